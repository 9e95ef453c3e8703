fn main() -> std::process::ExitCode {
    karpenter_capi::main()
}
