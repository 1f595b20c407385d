//! One NCCL library, and whether programs can be built against it.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::probe::{self, Loaded};
use super::search::Found;
use crate::install_paths::InstallPaths;

pub struct Installation {
    found: Found,
    loaded: Result<Loaded, String>,
    header: Option<Header>,
    /// Whether `-lnccl` finds it.
    is_linkable: bool,
}

struct Header {
    file: PathBuf,
    version: Option<String>,
}

impl Header {
    /// The library is in `lib`, or one deeper as in `/usr/lib/x86_64-linux-gnu`.
    fn of(library: &Path) -> Option<Self> {
        let is_deeper = library.parent()?.parent()?.ends_with("lib");
        let file = library.ancestors().nth(2 + usize::from(is_deeper))?.join("include/nccl.h");
        let text = String::from_utf8_lossy(&fs::read(&file).ok()?).into_owned();
        let defined = |name| {
            text.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["#define", word, value, ..] if word == name => Some(value),
                _ => None,
            })
        };
        let parts: Option<Vec<_>> =
            ["NCCL_MAJOR", "NCCL_MINOR", "NCCL_PATCH"].into_iter().map(defined).collect();
        Some(Self { version: parts.map(|parts| parts.join(".")), file })
    }
}

impl Installation {
    pub fn inspect(found: Found, install: &InstallPaths) -> Self {
        Self {
            loaded: probe::load(&install.program, &found.file),
            header: Header::of(&found.file),
            is_linkable: found.file.with_file_name("libnccl.so").exists(),
            found,
        }
    }

    pub fn file(&self) -> &Path {
        &self.found.file
    }

    /// As in `NCCL 2.32.3`.
    pub fn title(&self) -> String {
        match &self.loaded {
            Ok(Loaded { version, ccl_version: Some(ours), .. }) => {
                format!("ccl {ours} as NCCL {version}")
            }
            Ok(Loaded { version, .. }) => format!("NCCL {version}"),
            Err(cause) => format!("it does not load: {cause}"),
        }
    }

    /// `None` if there is no header, or either version is unknown.
    fn header_matches(&self) -> Option<bool> {
        Some(*self.header.as_ref()?.version.as_ref()? == self.loaded.as_ref().ok()?.version)
    }

    pub fn lines(&self) -> Vec<String> {
        let header = match &self.header {
            None => "no nccl.h: it comes in a package of its own (libnccl-dev or libnccl-devel), \
                and in ccl's archive and wheel"
                .into(),
            Some(Header { file, version }) => {
                let verdict = match self.header_matches() {
                    Some(true) => ", which matches",
                    Some(false) => ", which does NOT match: install both from one release",
                    None => "",
                };
                let version = version.as_deref().unwrap_or("of no version");
                format!("header {} is {version}{verdict}", file.display())
            }
        };
        let through = format!("found through {}", self.found.through.join(", "));
        let link = "no libnccl.so, so -lnccl fails: link with -l:libnccl.so.2";
        [self.title(), through, header]
            .into_iter()
            .chain((!self.is_linkable).then(|| link.into()))
            .collect()
    }

    pub fn to_json(&self) -> Value {
        let loaded = self.loaded.as_ref().ok();
        json!({
            "path": self.found.file.to_string_lossy(),
            "found_through": self.found.through,
            "version": loaded.map(|loaded| &loaded.version),
            "ccl_version": loaded.map(|loaded| &loaded.ccl_version),
            "error": self.loaded.as_ref().err(),
            "header": self.header.as_ref().map(|header| json!({
                "path": header.file.to_string_lossy(),
                "version": header.version,
                "matches": self.header_matches(),
            })),
            "linkable": self.is_linkable,
        })
    }
}
