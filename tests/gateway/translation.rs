//! Messages and Responses on engines that have only chat completions, and repairs.
