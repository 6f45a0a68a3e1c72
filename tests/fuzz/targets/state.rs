#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    dio::fuzz::state(data);
});
