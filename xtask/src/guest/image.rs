//! The guest's kernel, initramfs and emulator, from Debian's packages. They are unpacked
//! into the cache, since installing them would change how this machine boots.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::install;
use crate::shell::{Run, command, root};

const KERNEL: &str = "linux-image-amd64";
const EMULATOR: [&str; 4] =
    ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"];
const MODULES: [&str; 8] = [
    "virtio_pci",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    "bridge",
    "veth",
    "crc32_generic",
    "rdma_rxe",
];

/// Why the guest cannot run on this machine, or `None` if it can.
pub fn unsupported_reason() -> Option<&'static str> {
    let is_debian = fs::read_to_string("/etc/os-release")
        .is_ok_and(|release| release.lines().any(|line| line == "ID=debian"));
    (!is_debian || !cfg!(target_arch = "x86_64")).then_some("the guest needs Debian on x86-64")
}

/// The folder that holds `kernel`, `emulator/` and `initial/`.
pub fn prepare() -> Result<PathBuf> {
    install::apt(&["ibverbs-providers", "iproute2"])?;
    install::cached("ccl/soft-roce-1", |image| {
        if install::is_root() {
            command("apt-get").args(["-qq", "update"]).run()?;
        }
        // Those of the emulator's libraries that this machine lacks.
        let plan = ["--simulate", "--no-install-recommends", "install", EMULATOR[0]];
        let plan = command("apt-get").args(plan).read()?;
        let lacking = plan.lines().filter_map(|line| line.strip_prefix("Inst ")?.split(' ').next());
        unpack(&lacking.chain(EMULATOR).collect::<Vec<_>>(), &image.join("emulator"))?;

        let depends = command("apt-cache").args(["depends", KERNEL]).env("LC_ALL", "C").read()?;
        let kernel = depends.lines().find_map(|line| line.trim().strip_prefix("Depends: "));
        let kernel = kernel.with_context(|| format!("apt does not know {KERNEL}"))?;
        let unpacked = image.join("unpacked");
        unpack(&[kernel, "busybox-static"], &unpacked)?;
        take_kernel(&unpacked, kernel.trim_start_matches("linux-image-"), image)?;
        Ok(fs::remove_dir_all(unpacked)?)
    })
}

fn unpack(packages: &[&str], into: &Path) -> Result<()> {
    let downloads = into.with_extension("debs");
    fs::create_dir_all(&downloads)?;
    // As root, apt would hand the download to a user who cannot write here.
    let download = ["-qq", "-oAPT::Sandbox::User=root", "download"];
    command("apt-get").args(download).args(packages).current_dir(&downloads).run()?;
    for package in fs::read_dir(&downloads)? {
        command("dpkg-deb").arg("--extract").arg(package?.path()).arg(into).run()?;
    }
    Ok(fs::remove_dir_all(downloads)?)
}

fn take_kernel(unpacked: &Path, release: &str, image: &Path) -> Result<()> {
    fs::copy(unpacked.join(format!("boot/vmlinuz-{release}")), image.join("kernel"))?;
    // Debian 13 keeps programs and modules under /usr.
    let top = Some(unpacked.join("usr")).filter(|usr| usr.join("lib/modules").exists());
    let top = top.as_deref().unwrap_or(unpacked);
    let (busybox, initial) = (top.join("bin/busybox"), image.join("initial"));
    fs::create_dir_all(initial.join("modules"))?;
    fs::copy(&busybox, initial.join("busybox"))?;

    command(busybox).args(["depmod", "-b"]).arg(top).arg(release).run()?;
    let modules = top.join("lib/modules").join(release);
    let dependencies = fs::read_to_string(modules.join("modules.dep"))?;
    let mut ordered = Vec::new();
    // A module that is not listed is built in.
    for line in dependencies.lines() {
        let Some((file, _)) = line.split_once(':') else { continue };
        if MODULES.iter().any(|module| file.contains(&format!("/{module}.ko"))) {
            add_after_its_needs(file, &dependencies, &mut ordered);
        }
    }
    for (position, file) in ordered.into_iter().enumerate() {
        let name = file.rsplit('/').next().unwrap_or(file);
        fs::copy(modules.join(file), initial.join(format!("modules/{position:03}-{name}")))?;
    }
    Ok(())
}

fn add_after_its_needs<'a>(file: &'a str, dependencies: &'a str, ordered: &mut Vec<&'a str>) {
    if !ordered.contains(&file) {
        let needs =
            dependencies.lines().find_map(|line| line.strip_prefix(file)?.strip_prefix(':'));
        for need in needs.unwrap_or_default().split_whitespace() {
            add_after_its_needs(need, dependencies, ordered);
        }
        ordered.push(file);
    }
}

/// Packs the initramfs, with the checkout's `init`, into `archive`.
pub fn pack(image: &Path, archive: &Path) -> Result<()> {
    let script = r#"for folder in "$1" "$2"; do cd "$folder"; find . | "$1/busybox" cpio -o -H newc
                    done >"$3" 2>/dev/null"#;
    let folders = [image.join("initial"), root().join("xtask/guest")];
    command("sh").args(["-ec", script, "sh"]).args(folders).arg(archive).run()
}
