//! Cargo's build script. It names this build by a hash of its source, so that a command and a daemon
//! can tell whether they understand each other. It also sets up a debug build for the tests.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{fs, io};

fn add(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    path.hash(hasher);
    if !path.is_dir() {
        return fs::read(path).map(|bytes| bytes.hash(hasher));
    }
    let entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path()));
    let mut inner = entries.collect::<io::Result<Vec<_>>>()?;
    // An editor's lock can be a symlink to nothing.
    inner.retain(|path| path.exists());
    inner.sort();
    inner.iter().try_for_each(|path| add(path, hasher))
}

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    for source in ["Cargo.toml", "src"] {
        println!("cargo::rerun-if-changed={source}");
        add(source.as_ref(), &mut hasher)?;
    }
    let id = hasher.finish();
    println!("cargo::rustc-env=REWINDFS_BUILD=rewindfs-build-{id:016x}");
    println!("cargo::rustc-check-cfg=cfg(debug_build)");
    if std::env::var("PROFILE").is_ok_and(|profile| profile == "debug") {
        println!("cargo::rustc-cfg=debug_build");
        // Tests start thousands of commands, each of which would relocate itself first.
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
    Ok(())
}
