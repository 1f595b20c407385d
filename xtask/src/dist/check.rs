//! Installs the packages outside the checkout, and uses them as people would.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use super::Packages;
use crate::shell::{Run, command, empty_folder, root, target};
use crate::suite::Outcome;
use crate::{cargo, install};

/// Packs what the other suites have built. Those binaries link libibverbs.
pub fn quick() -> Result<Outcome> {
    let packages = super::pack(&cargo::build_all()?, &target("package-test")?)?;
    Scratch::new(&["libcuda.so.1"])?.install(&packages)?;
    Ok(Outcome::Ran { passed: 2, failed: 0 })
}

pub fn release() -> Result<Outcome> {
    let scratch = Scratch::new(&["libcuda.so.1", "libibverbs.so.1"])?;
    scratch.install(&super::build()?)?;
    scratch.cargo_install()?;
    scratch.pip_install()?;
    Ok(Outcome::Ran { passed: 4, failed: 0 })
}

/// A folder outside the checkout.
struct Scratch(PathBuf);

impl Scratch {
    /// Empty files shadow the `absent` libraries, so that programs run here cannot load them.
    fn new(absent: &[&str]) -> Result<Self> {
        let scratch =
            Self(command("mktemp").args(["-d", "-t", "ccl-XXXXXX"]).read()?.trim().into());
        empty_folder(&scratch.0.join("absent"))?;
        absent.iter().try_for_each(|name| fs::write(scratch.0.join("absent").join(name), ""))?;
        Ok(scratch)
    }

    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = command(program.as_ref());
        command.current_dir(&self.0).env("LD_LIBRARY_PATH", self.0.join("absent"));
        command.env("LD_BIND_NOW", "1").env("CCL_TIMEOUT", "120");
        command
    }

    fn install(&self, Packages { archive, wheel }: &Packages) -> Result<()> {
        install::apt(&["cmake", "make", "pkg-config"])?;
        self.command("tar").arg("-xzf").arg(archive).run()?;
        let moved = self.0.join("moved");
        fs::rename(self.0.join("ccl"), &moved)?;
        self.check(&moved.join("bin/ccl"), &moved)?;

        self.check_wheel("python", |pip| pip.arg("--no-index").arg(wheel))
    }

    /// It installs the last commit, not the working tree.
    fn pip_install(&self) -> Result<()> {
        let url = format!("git+file://{}", root().display());
        let built = target("")?;
        self.check_wheel("from-git", |pip| pip.arg(url).env("CARGO_TARGET_DIR", built))
    }

    fn check_wheel(
        &self,
        name: &str,
        add: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<()> {
        let python = self.0.join(name);
        install::virtual_environment(&python)?;
        let options = ["install", "--quiet", "--disable-pip-version-check"];
        add(command(python.join("bin/pip")).args(options)).run()?;
        let (ccl, python) = (python.join("bin/ccl"), python.join("bin/python"));
        let home = self.command(&python).args(["-c", "import ccl; print(ccl.home())"]).read()?;
        self.sum(&ccl, &[&python, &root().join("packaging/tests/sum.py")])?;
        self.check(&ccl, Path::new(home.trim()))
    }

    /// It installs the last commit, not the working tree.
    fn cargo_install(&self) -> Result<()> {
        let mut install = cargo::plain("install");
        install.current_dir(&self.0).args(["--locked", "--root", "cargo", "--git"]);
        install.arg(format!("file://{}", root().display())).arg("ccl");
        install.arg("--target-dir").arg(target("")?).run()?;
        self.bench(&self.0.join("cargo/bin/ccl"))
    }

    fn bench(&self, ccl: &Path) -> Result<()> {
        self.command(ccl).args(["bench", "-e", "32K", "-f", "64", "-n", "1"]).run()
    }

    fn check(&self, ccl: &Path, home: &Path) -> Result<()> {
        self.bench(ccl)?;
        let info = self.command(ccl).arg("exec").arg(ccl).arg("info").read()?;
        let loads = format!("own loads {}/lib/libnccl.so.2 (ccl ", home.canonicalize()?.display());
        for expected in [&*loads, ", which matches", "kernels    sm_", "\n  ib "] {
            ensure!(info.contains(expected), "`ccl info` does not say {expected:?}:\n{info}");
        }

        let (sources, build) = (root().join("packaging/tests"), self.0.join("build"));
        empty_folder(&build)?;
        self.plugin(ccl, home, &build)?;
        for name in ["nccl", "ccl"] {
            let mut pkg_config = self.command("pkg-config");
            pkg_config.env("PKG_CONFIG_PATH", home.join("lib/pkgconfig"));
            let flags = pkg_config.args(["--cflags", "--libs", name]).read()?;
            let mut compiler = self.command("cc");
            compiler.arg(sources.join("sum.c")).args(flags.split_whitespace());
            compiler.arg("-o").arg(build.join(name)).env_remove("LD_LIBRARY_PATH").run()?;
            // This program has no rpath, so it finds the library only through `ccl exec`.
            self.sum(ccl, &[ccl, "exec".as_ref(), &build.join(name)])?;
        }
        let mut cmake = command("cmake");
        cmake.arg("-S").arg(sources).arg("-B").arg(&build).env("CMAKE_PREFIX_PATH", home).read()?;
        command("cmake").arg("--build").arg(&build).read()?;
        ["through_nccl", "through_ccl"].iter().try_for_each(|it| self.sum(ccl, &[&build.join(it)]))
    }

    /// Follows the plugin guide with nothing but the package.
    fn plugin(&self, ccl: &Path, home: &Path, build: &Path) -> Result<()> {
        let (documents, plugin) = (home.join("share/doc/ccl"), build.join("c-unix.so"));
        ensure!(documents.join("docs/plugins.md").is_file(), "the plugin guide is missing");
        let mut compiler = command("cc");
        compiler.args(["-shared", "-fPIC", "-I"]).arg(home.join("include")).arg("-o").arg(&plugin);
        compiler.arg(documents.join("examples/c-plugin/unix_socket.c")).run()?;
        let mut check = self.command(ccl);
        check
            .args(["check-transport", "c-unix", "--only", "order"])
            .env("CCL_PLUGINS", plugin)
            .run()
    }

    fn sum(&self, ccl: &Path, program: &[&Path]) -> Result<()> {
        let mut job = self.command(ccl);
        let printed = job.args(["run", "-n", "2"]).args(program).env("CCL_DEVICE", "cpu").read()?;
        ensure!(
            printed.matches("over 2 ranks is 14").count() == 2,
            "{program:?} printed {printed}"
        );
        Ok(())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.0);
    }
}
