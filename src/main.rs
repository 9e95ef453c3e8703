/// Unlike the system's allocator, mimalloc gives back the memory that an initial list or a burst
/// of nodes took.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    // By default, mimalloc waits before it releases memory. That adds a fifth to a fleet's peak
    // memory, and an idle process would never release it.
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 0);
    karpenter_capi::main()
}
