use crate::error::causes;
use crate::sys::Escaped;

causes! {
    /// Why a directory cannot be mounted, or a daemon cannot go on.
    pub enum MountError {
        DeviceDenied { cause: String } => "FUSE is not available: cannot open /dev/fuse: {cause}",
            "as root, run `chmod 666 /dev/fuse`, which is how distributions ship it";
        DeviceMissing { cause: String } => "FUSE is not available: cannot open /dev/fuse: {cause}",
            "as root, run `modprobe fuse`; a container needs `--device /dev/fuse --cap-add SYS_ADMIN`";
        HelperMissing => "fusermount3 is not installed", "install it with `sudo apt-get install fuse3`";
        AllowOtherForbidden => "--allow-other is not permitted to ordinary users here",
            "as root, add the line `user_allow_other` to /etc/fuse.conf";
        NotADirectory { path: Escaped } => "{path} is not a directory", "name the directory to cover";
        NoDirectory { path: Escaped } => "there is no directory {path}", "check the spelling, or create it first";
        AlreadyMounted { root: Escaped, place: String } => "{root} is already mounted",
            "`overlayctl -C {place} status` describes it; unmount it first to change its options";
        AlreadyCovered { root: Escaped, place: Escaped } => "{root} is already covered by the mount at {place}",
            "use that mount; it keeps each repository inside apart";
        MountedInside { root: Escaped, place: Escaped, quoted: String } =>
            "{place}, inside {root}, is already mounted", "run `overlayctl unmount {quoted}` first";
        LocksHeld { holders: String } =>
            "these programs have files locked or mapped, and locks do not cross the mount, so their data could be destroyed: {holders}",
            "stop them, mount, and then start them again";
        StoreInUse { store: Escaped } => "another process is using the store at {store}",
            "wait for it to end; a daemon in another mount namespace counts too";
        BadMountPoint { root: Escaped, point: Escaped } => "cannot mount {root} at {point}",
            "cover a project's directory, in place or at a mount point outside it";
        SystemNeedsRoot => "--system needs root", "run `sudo overlayctl service enable --system DIR`";
        HomeNeedsRoot => "a home is covered by root, so that sshd, sudo and containers can enter it", "run `overlayctl init --home`";
        ShutsSshdOut { root: Escaped } => "{root} holds the keys for logging in, and sshd could not read them under this mount", "run `overlayctl init --home`, or add --allow-other";
        SelinuxShutsSshdOut { root: Escaped } => "SELinux would keep sshd from reading the keys for logging in, once {root} is on FUSE",
            "allow it with `sudo setsebool -P use_fusefs_home_dirs on`; if the policy has no such boolean, cover your projects instead";
        StoreOverlaps { store: Escaped, root: Escaped } => "the store {store} and the workspace {root} lie inside one another",
            "whatever wrecks the workspace would take its history too; choose another place with --store";
        StoreOfAnother { store: Escaped, other: Escaped } =>
            "the store at {store} belongs to {other}", "give each workspace a store of its own";
        CannotMount { point: Escaped, cause: String } => "cannot mount at {point}: {cause}", "`overlayctl doctor` checks what FUSE needs";
        CannotUnmount { point: Escaped } => "cannot unmount {point}", "the daemon's log has the cause";
        EndedEarly => "overlayd ended before it served", "add --foreground to see why";
        NoWorkerLives => "no worker could be kept running, so the directory has been uncovered",
            "see the errors above, then mount it again";
        NoSupervisor => "cannot talk to the supervisor", "";
    }
}

causes! {
    pub enum SystemdError {
        NoSystemctl { cause: String, hint: &'static str } => "cannot run systemctl: {cause}", "{hint}";
        Failed { verb: String, output: String, hint: &'static str } => "systemctl {verb} failed: {output}", "{hint}";
        PathTooLong { dir: Escaped } => "{dir} is too long for the name of a unit", "cover a directory above it, or use `overlayctl mount`";
        NeedsRoot => "a system service needs root", "run the same command with sudo";
    }
}
