//! `ccl info` and `ccl exec`, with stub libraries in place of NCCL.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::Process;
use crate::{CCL, ccl, refused};

struct Machine(TempDir);

impl Machine {
    /// Beside the program, so that it can be linked there.
    fn new() -> Self {
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, text).unwrap();
        path
    }

    fn compile(&self, name: &str, source: &str, flags: &[&str]) -> PathBuf {
        let (source, output) = (self.write("source.c", source), self.write(name, ""));
        Process::run(Command::new("cc").arg(source).args(flags).arg("-o").arg(&output)).success();
        output
    }

    fn library(&self, folder: &str, body: &str) -> PathBuf {
        let source = format!("int ncclGetVersion(int *code) {{ {body}; return 0; }}");
        let flags = ["-shared", "-fPIC", "-Wl,-soname,libnccl.so.2"];
        self.compile(&format!("{folder}/libnccl.so.2"), &source, &flags)
    }

    /// Prints the version that it gets, and brings its own `library` as PyTorch does.
    fn bundling(&self, library: &Path) -> PathBuf {
        let source = "#include <stdio.h>\nint ncclGetVersion(int *);\n\
            int main(void) { int code; ncclGetVersion(&code); printf(\"%d\", code); return 7; }";
        let rpath =
            format!("-Wl,--disable-new-dtags,-rpath,{}", library.parent().unwrap().display());
        self.compile("program", source, &[library.to_str().unwrap(), &rpath])
    }

    /// The command, in a folder laid out like the archive.
    fn install(&self, prefix: &str, library_code: u32) -> Command {
        self.library(&format!("{prefix}/lib"), &format!("*code = {library_code}"));
        self.write(&format!("{prefix}/include/ccl.h"), "");
        let program = self.path(prefix).join("bin/ccl");
        fs::create_dir(program.parent().unwrap()).unwrap();
        fs::hard_link(CCL, &program).unwrap();
        Command::new(program)
    }
}

fn header(minor: u32, patch: u32) -> String {
    format!("#define NCCL_MAJOR 2\r\n#define  NCCL_MINOR\t{minor}\n#define NCCL_PATCH {patch}\n")
}

#[test]
fn info_finds_each_nccl_and_says_which_is_loaded() {
    let machine = Machine::new();
    let on_path = machine.library("module/lib", "*code = 2708");
    let at_home = machine.library("home/lib", "*code = 22105");
    machine.write("home/include/nccl.h", &header(18, 3));
    let wheel = "venv/lib/python3.12/site-packages/nvidia/nccl";
    let in_python = machine.library(&format!("{wheel}/lib"), "*code = 22809");
    machine.write(&format!("{wheel}/include/nccl.h"), &header(28, 9));
    let crashes = machine.library("cuda/lib64", "__builtin_trap()");
    let garbage = machine.write("conda/lib/libnccl.so.2.1", "not a library");
    let program = machine.bundling(&in_python);

    let info = |format| {
        let mut command = ccl("info --format");
        command.arg(format).arg(&program).env("LOADEDMODULES", "gcc/13:nccl/2.7.8");
        let places = [("LD_LIBRARY_PATH", "module/lib"), ("NCCL_HOME", "home")];
        let more = [("VIRTUAL_ENV", "venv"), ("CUDA_HOME", "cuda"), ("CONDA_PREFIX", "conda")];
        command.envs(places.into_iter().chain(more).map(|(name, at)| (name, machine.path(at))));
        Process::run(command.env("CCL_SECRET", "swordfish")).success()
    };
    let report: Value = serde_json::from_str(&info("JSON")).unwrap();
    let entry = |file: &Path| {
        report["nccl"].as_array().unwrap().iter().find(|it| it["path"] == json!(file)).unwrap()
    };
    let summary = |file| json!([entry(file)["version"], entry(file)["header"]["matches"]]);
    assert_eq!(summary(&on_path), json!(["2.7.8", null]));
    assert_eq!(summary(&at_home), json!(["2.21.5", false]));
    assert_eq!(summary(&in_python), json!(["2.28.9", true]));
    assert_eq!(entry(&at_home)["found_through"], json!(["NCCL_HOME"]));
    assert!(entry(&crashes)["error"].as_str().unwrap().contains("SIG"));
    assert!(entry(&garbage)["error"].is_string());
    assert_eq!(report["loads"][0], json!({ "program": null, "library": on_path }));
    assert_eq!(report["loads"][1], json!({ "program": program, "library": in_python }));
    assert_eq!(report["modules"], json!(["gcc/13", "nccl/2.7.8"]));

    let text = info("text");
    for expected in ["NCCL 2.21.5", "is 2.18.3, which does NOT match", "no nccl.h", "CCL_SECRET"] {
        assert!(text.contains(expected), "{text}");
    }
    assert!(!text.contains("swordfish"));
}

#[test]
fn info_reports_a_bad_setting_and_refuses_a_missing_program() {
    let text = Process::run(ccl("info").env("CCL_TIMEOUT", "soon")).success();
    assert!(text.contains("error: CCL_TIMEOUT is \"soon\""), "{text}");
    refused(&mut ccl("info /no/such/program"), "/no/such/program is not a file");
}

#[test]
fn exec_wins_over_a_bundled_library() {
    let machine = Machine::new();
    let program = machine.bundling(&machine.library("bundled", "*code = 1"));
    assert_eq!(Process::run(&mut Command::new(&program)).stdout, "1");
    let exit = Process::run(machine.install("ours", 2).args(["exec", "--"]).arg(&program));
    assert_eq!((&*exit.stdout, exit.status.code(), &*exit.stderr), ("2", Some(7), ""));

    let cache = tempfile::tempdir().unwrap();
    let mut awkward = machine.install("My Files: $1", 3);
    awkward.arg("exec").arg(&program).env("XDG_CACHE_HOME", cache.path());
    for exit in [Process::run(&mut awkward), Process::run(&mut awkward)] {
        assert_eq!((&*exit.stdout, &*exit.stderr), ("3", ""));
    }
}

#[test]
fn exec_says_why_it_cannot() {
    let machine = Machine::new();
    let exit =
        refused(machine.install("ours", 2).args(["exec", "no-such"]), "cannot start `no-such`");
    assert_eq!(exit.status.code(), Some(127));
    refused(
        machine.install("a:b", 2).args(["exec", "true"]).env("XDG_CACHE_HOME", "/a b"),
        "move ccl",
    );
    let mut alone = machine.install("alone", 2);
    fs::remove_file(machine.path("alone/include/ccl.h")).unwrap();
    refused(alone.args(["exec", "true"]), "no library came with");
}
