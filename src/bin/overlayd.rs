fn main() -> std::process::ExitCode {
    rewindfs::overlayd()
}
