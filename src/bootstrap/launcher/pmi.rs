//! The PMI-1 text protocol, as spoken by Hydra (MPICH, Intel MPI) and by `srun --mpi=pmi2`.

use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::net::UnixStream;
use std::sync::Mutex;
use std::time::Duration;

use ccl_core::Result;
use nix::libc;

use super::{Store, unset};
use crate::settings::Variables;
use crate::sys::lock;

const LONGEST_LINE: usize = 4096;

/// A process may start PMI only once, and the launcher fails the job if it never ends it.
static SESSION: Mutex<Option<Session>> = Mutex::new(None);

pub struct Pmi {
    descriptor: i32,
}

impl Pmi {
    pub fn new(variables: Variables) -> Result<Self> {
        let open = |text: &str| text.parse().ok().filter(|descriptor| *descriptor >= 0);
        let descriptor = variables.parse("PMI_FD", "the launcher's socket", open)?;
        Ok(Self { descriptor: descriptor.ok_or_else(|| unset("PMI_FD"))? })
    }
}

impl Store for Pmi {
    fn name(&self) -> &'static str {
        "the launcher's PMI"
    }

    fn broadcast(&mut self, key: &str, offer: Option<&str>) -> io::Result<String> {
        let mut session = lock(&SESSION);
        let session = match &mut *session {
            Some(session) => session,
            empty => empty.insert(Session::start(self.descriptor)?),
        };
        let space = field(&session.call("cmd=get_my_kvsname")?, "kvsname")?;
        if let Some(value) = offer {
            session.call(&format!("cmd=put kvsname={space} key={key} value={value}"))?;
        }
        session.call("cmd=barrier_in")?;
        field(&session.call(&format!("cmd=get kvsname={space} key={key}"))?, "value")
    }
}

struct Session {
    socket: UnixStream,
    process: u32,
}

impl Session {
    fn start(descriptor: i32) -> io::Result<Self> {
        // SAFETY: the launcher opened it for the life of the process, and it is only duplicated.
        let socket = unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned();
        let closed = |cause| io::Error::other(format!("PMI_FD was not passed on ({cause})"));
        let socket = UnixStream::from(socket.map_err(closed)?);
        // Fails unless it is a socket, so that a file under that number is never written to.
        socket.take_error().map_err(closed)?;
        let mut session = Self { socket, process: std::process::id() };
        session.call("cmd=init pmi_version=1 pmi_subversion=1")?;
        // SAFETY: the handler is a plain function that does not unwind.
        unsafe { libc::atexit(finish) };
        Ok(session)
    }

    /// Reads no further than the reply, since an MPI library may share the socket.
    fn call(&mut self, command: &str) -> io::Result<String> {
        self.socket.write_all(format!("{command}\n").as_bytes())?;
        let (mut line, mut byte) = (Vec::new(), [0]);
        while byte != *b"\n" && line.len() < LONGEST_LINE {
            self.socket.read_exact(&mut byte)?;
            line.extend(byte);
        }
        let reply = String::from_utf8_lossy(&line).trim().to_owned();
        match field(&reply, "rc") {
            Ok(code) if code != "0" => Err(io::Error::other(format!("it answered {reply:?}"))),
            _ => Ok(reply),
        }
    }
}

fn field(reply: &str, name: &str) -> io::Result<String> {
    let value = reply.split(' ').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='));
    value.map(String::from).ok_or_else(|| io::Error::other(format!("{reply:?} lacks {name}")))
}

extern "C" fn finish() {
    if let Ok(Some(session)) = SESSION.try_lock().as_deref_mut()
        && session.process == std::process::id()
    {
        _ = session.socket.set_read_timeout(Some(Duration::from_secs(5)));
        _ = session.call("cmd=finalize");
    }
}
