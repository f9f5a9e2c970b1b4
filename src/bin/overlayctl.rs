fn main() -> std::process::ExitCode {
    rewindfs::overlayctl()
}
