//! The exchange through torchrun's store, on a stand-in. The suite `torchrun` has the real one.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use super::*;

type Keys = Arc<Mutex<HashMap<Vec<u8>, Vec<u8>>>>;

fn answer_client(mut client: TcpStream, keys: &Keys) -> io::Result<()> {
    fn take<const LEN: usize>(client: &mut TcpStream) -> io::Result<[u8; LEN]> {
        let mut bytes = [0; LEN];
        client.read_exact(&mut bytes).map(|()| bytes)
    }
    let counted = |client: &mut TcpStream| {
        let mut bytes = vec![0; u64::from_ne_bytes(take(client)?) as usize];
        client.read_exact(&mut bytes).map(|()| bytes)
    };
    take::<5>(&mut client)?;
    loop {
        let [query] = take(&mut client)?;
        if query == 6 {
            take::<8>(&mut client)?;
        }
        let (key, all) = (counted(&mut client)?, || keys.lock().unwrap());
        let reply = match query {
            1 => {
                counted(&mut client).map(|value| drop(all().insert(key, value))).map(|()| vec![])?
            }
            3 => all().get(&key).map(|it| [&it.len().to_ne_bytes()[..], it].concat()).unwrap(),
            4 => {
                let (amount, mut all) = (i64::from_ne_bytes(take(&mut client)?), all());
                let counter = all.entry(key).or_insert(vec![0; 8]);
                let sum = i64::from_ne_bytes(counter[..].try_into().unwrap()) + amount;
                *counter = sum.to_ne_bytes().into();
                counter.clone()
            }
            6 => {
                while !all().contains_key(&key) {
                    thread::sleep(Duration::from_millis(1));
                }
                vec![0]
            }
            _ => u64::from(all().remove(&key).is_some()).to_ne_bytes().into(),
        };
        client.write_all(&reply)?;
    }
}

#[test]
fn restarted_ranks_get_the_new_root_whatever_earlier_attempts_have_left() {
    let (listener, keys) = (TcpListener::bind("127.0.0.1:0").unwrap(), Keys::default());
    let address = ("127.0.0.1".to_owned(), listener.local_addr().unwrap().port());
    let shared = keys.clone();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let keys = shared.clone();
            thread::spawn(move || answer_client(client, &keys));
        }
    });
    let deadline = Instant::now() + Duration::from_secs(60);
    let agent = || Agent { address: address.clone(), size: 3, deadline };
    let mut store = TcpStore::connect(&address, deadline).unwrap();
    let has_value = |value: &str| keys.lock().unwrap().values().any(|it| it == value.as_bytes());
    for (root, early_ranks) in [("first", 2), ("second", 1), ("third", 0)] {
        // Two ranks have died with tickets, and a rank 0 has answered one of those.
        let taken = store.add(&tickets_key("id"), 2).unwrap();
        store.set(&answer_key("id", taken), "stale").unwrap();
        thread::scope(|scope| {
            let start = |_| scope.spawn(|| agent().broadcast("id", None).unwrap());
            let mut ranks: Vec<_> = (0..early_ranks).map(start).collect();
            while store.add(&tickets_key("id"), 0).unwrap() < taken + early_ranks {}
            assert_eq!(agent().broadcast("id", Some(root)).unwrap(), root);
            ranks.extend((early_ranks..2).map(start));
            ranks.into_iter().for_each(|rank| assert_eq!(rank.join().unwrap(), root));
        });
        // Rank 0 ends by removing its answers, since they hold the secret.
        while has_value(root) {
            assert!(Instant::now() < deadline, "an answer is left");
            thread::yield_now();
        }
    }
}
