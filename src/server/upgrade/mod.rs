//! Replaces this process with the binary now on disk, without closing a listening socket.
//!
//! The old process starts the new one with a socket pair as its standard input:
//!
//! | New process | Old process |
//! |---|---|
//! | loads its config; `Hello` | sends the sockets through Pingora's transfer, then `Offer` |
//! | resolves the backends; `WantState` | `HandedState` |
//! | starts accepting; `Ready` | stops accepting and drains |
//!
//! Until `Ready` the old process has given up nothing, so after any failure it just goes on.
//! While it drains, the two trade the bulletins that gateways trade, over the control socket.

mod earlier;
mod messages;
mod new_process;
mod old_process;
mod program;

pub(super) use earlier::{EarlierProcesses, ask_for_gateways};
pub(super) use messages::HandedState;
pub(super) use new_process::{Inheritance, Predecessor};
pub(super) use old_process::{Handover, start_successor};
pub(super) use program::CommandLine;
