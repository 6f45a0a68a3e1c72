#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// In KiB, as the allocator counts.
const LARGE_BLOCK: std::ffi::c_long = 4 << 10;
const ARENA: std::ffi::c_long = 128 << 10;

/// The memory budget counts what is alive, so the allocator must not keep much more. A large block
/// gets pages of its own, which grow with no copy and go back to the system when it is freed. The
/// rest is mapped in small steps, since a limit on data counts unused pages too.
extern "C" fn keep_little_spare_memory() {
    use mimalloc::{option_set, sys};
    option_set(sys::mi_option_arena_max_object_size, LARGE_BLOCK);
    option_set(sys::mi_option_remap_threshold, LARGE_BLOCK);
    option_set(sys::mi_option_arena_reserve, ARENA);
}

/// Rust's runtime allocates before `main`, and that first allocation would map 1 GiB.
#[expect(unsafe_code, reason = "the function only stores three numbers, and needs no runtime")]
#[unsafe(link_section = ".init_array")]
#[used]
static BEFORE_MAIN: extern "C" fn() = keep_little_spare_memory;

fn main() -> std::process::ExitCode {
    dio::main()
}
