//! Messages and descriptors over Unix sockets.

use std::fs::File;
use std::io::{IoSlice, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use ccl_socket::system_error;
use ccl_socket::unix::{Listener, Received, Socket};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};

/// Tests run one at a time, since some lower the process's limit on open files.
fn exclusive() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

fn name() -> Vec<u8> {
    format!("ccl-socket-test-{}", std::process::id()).into()
}

fn pair() -> (Socket, Socket) {
    let (listener, client) = (Listener::bind(&name()).unwrap(), Socket::new().unwrap());
    client.connect(&name()).unwrap();
    (client, listener.accept().unwrap().unwrap())
}

/// The read end and the write end.
fn pipe() -> (File, OwnedFd) {
    let (reader, writer) = nix::unistd::pipe2(OFlag::O_NONBLOCK).unwrap();
    (reader.into(), writer)
}

/// A pipe is at its end only once every copy of the write end is closed.
fn assert_no_leak(mut reader: File) {
    assert_eq!(reader.read(&mut [0]).expect("a write end is still open"), 0);
}

fn send_raw(socket: &Socket, bytes: &[u8], attached: &OwnedFd, copies: usize) {
    let descriptors = vec![attached.as_raw_fd(); copies];
    let (bytes, rights) = ([IoSlice::new(bytes)], [ControlMessage::ScmRights(&descriptors)]);
    sendmsg::<()>(socket.as_fd().as_raw_fd(), &bytes, &rights, MsgFlags::empty(), None).unwrap();
}

/// Runs `action` while the process can open `spare` more files, which is 0 or 1.
fn with_spare_files<T>(spare: u64, action: impl FnOnce() -> T) -> T {
    let lowest_free = File::open("/dev/null").unwrap().as_raw_fd() as u64;
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, lowest_free + spare, hard).unwrap();
    let outcome = action();
    setrlimit(Resource::RLIMIT_NOFILE, soft, hard).unwrap();
    outcome
}

#[test]
fn messages_sent_before_accept_arrive_in_order_and_outlive_the_sender() {
    let _guard = exclusive();
    let client = Socket::new().unwrap();
    assert_eq!(client.connect(&name()), Err(Errno::ECONNREFUSED));
    let listener = Listener::bind(&name()).unwrap();
    assert!(listener.accept().unwrap().is_none());
    client.connect(&name()).unwrap();
    client.send(&1_u64, None).unwrap();
    client.send(&2_u64, None).unwrap();
    drop(client);

    let server = listener.accept().unwrap().unwrap();
    assert_eq!(server.peer_pid() as u32, std::process::id());
    assert!(matches!(server.receive(), Ok(Received::Message(1_u64, Ok(None)))));
    assert!(matches!(server.receive(), Ok(Received::Message(2_u64, Ok(None)))));
    assert!(matches!(server.receive::<u64>(), Ok(Received::Closed)));
    assert_eq!(server.send(&3_u64, None), Err(Errno::EPIPE));
}

#[test]
fn neither_an_empty_nor_a_full_socket_blocks() {
    let _guard = exclusive();
    let (client, server) = pair();
    assert!(matches!(server.receive::<u64>(), Ok(Received::Nothing)));
    let refusal = (0..1_u64 << 24).find_map(|count| client.send(&count, None).err());
    assert_eq!(refusal, Some(Errno::EAGAIN));
}

#[test]
fn a_descriptor_arrives_open_and_closes_on_exec() {
    let _guard = exclusive();
    let ((client, server), (mut reader, writer)) = (pair(), pipe());
    client.send(&7_u64, Some(&writer)).unwrap();
    drop(writer);
    let Ok(Received::Message(7_u64, Ok(Some(writer)))) = server.receive() else { panic!() };
    assert_eq!(fcntl(&writer, FcntlArg::F_GETFD), Ok(FdFlag::FD_CLOEXEC.bits()));
    File::from(writer).write_all(b"ccl").unwrap();
    let mut text = String::new();
    reader.read_to_string(&mut text).unwrap();
    assert_eq!(text, "ccl");
}

#[test]
fn a_malformed_packet_counts_as_closing_and_leaks_no_descriptor() {
    let _guard = exclusive();
    for (len, copies) in [(0, 1), (7, 1), (9, 1), (8, 2), (8, 253)] {
        let ((client, server), (reader, writer)) = (pair(), pipe());
        send_raw(&client, &vec![0; len], &writer, copies);
        drop(writer);
        assert!(matches!(server.receive::<u64>(), Ok(Received::Closed)), "{len}, {copies}");
        assert_no_leak(reader);
    }
}

#[test]
fn a_descriptor_beyond_the_limit_on_open_files_is_reported_with_its_message() {
    let _guard = exclusive();
    let ((client, server), (reader, writer)) = (pair(), pipe());
    client.send(&1_u64, Some(&writer)).unwrap();
    client.send(&2_u64, Some(&writer)).unwrap();
    drop(writer);
    let received = with_spare_files(0, || server.receive());
    let Ok(Received::Message(1_u64, Err(errno))) = received else { panic!("{received:?}") };
    let error = system_error("receive a descriptor", errno);
    assert!(error.problem().contains("open files"), "{error}");
    assert!(error.remedy().contains("ulimit -n"), "{error}");
    assert!(matches!(server.receive(), Ok(Received::Message(2_u64, Ok(Some(_))))));
    assert_no_leak(reader);
}

#[test]
fn descriptors_that_only_partly_fit_the_limit_do_not_leak() {
    let _guard = exclusive();
    let ((client, server), (reader, writer)) = (pair(), pipe());
    send_raw(&client, &[0; 8], &writer, 3);
    drop(writer);
    assert!(matches!(with_spare_files(1, || server.receive::<u64>()), Ok(Received::Closed)));
    assert_no_leak(reader);
}
