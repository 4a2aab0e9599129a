use std::process::ExitCode;

use clap::Parser;

#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

/// Large buffers pass from thread to thread. Few arenas, with none set apart for large sizes, reuse
/// them instead of holding a set for each thread or asking the kernel for fresh pages. Pages
/// unused for a second go back.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[expect(unsafe_code, reason = "jemalloc reads its options from this symbol")]
#[unsafe(export_name = "malloc_conf")]
static ALLOCATOR_OPTIONS: &u8 = &b"narenas:2,oversize_threshold:0,thp:always,dirty_decay_ms:1000\0"[0];

fn main() -> ExitCode {
    freshet::run(freshet::Cli::parse())
}
