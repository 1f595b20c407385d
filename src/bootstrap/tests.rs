use std::thread;
use std::time::{Duration, Instant};

use ccl_core::{ErrorKind, Exchange};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::net::Contact;
use super::*;

fn on_each<T: Send>(builders: Vec<Builder>, rank: impl Fn(Job) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let spawn = |builder: Builder| scope.spawn(|| rank(builder.form().unwrap()));
        let threads: Vec<_> = builders.into_iter().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn ranks_exchange_in_rank_order() {
    for size in [1, 2, 3, 4, 5, 8, 13] {
        let secrets = on_each(Builder::local(size).unwrap(), |job| {
            for round in 0..3 {
                let part = |rank| vec![round; rank * 50_000];
                let all = job.exchange().all_gather(&part(job.rank())).unwrap();
                assert!(all == (0..size).map(part).collect::<Vec<_>>());
            }
            job.identity().secret
        });
        assert!(secrets.iter().all(|secret| *secret == secrets[0]));
    }
}

#[test]
fn split_orders_by_key_and_gives_each_child_its_own_secret() {
    let children = on_each(Builder::local(5).unwrap(), |job| {
        let color = (job.rank() < 4).then_some(job.rank() as u32 % 2);
        let child =
            job.child(|_| Ok(()), |job, ()| job).split(color, 1 - job.rank() as i64).unwrap()?;
        assert_ne!(child.identity().secret, job.identity().secret);
        Some(child.exchange().all_gather(&[job.rank() as u8]).unwrap().concat())
    });
    let (even, odd) = (Some(vec![2, 0]), Some(vec![3, 1]));
    assert_eq!(children, [even.clone(), odd.clone(), even, odd, None]);
}

#[test]
fn a_revoke_ends_an_exchange_only_after_set_up() {
    on_each(Builder::local(2).unwrap(), |job| {
        let exchange = |job: &Job| job.exchange().all_gather(&[]);
        if job.rank() == 0 {
            job.revoke();
        }
        job.connect(exchange).unwrap();
        job.control.wait(Instant::now() + Duration::from_secs(60), |_| job.health().check().err());
        assert_eq!(exchange(&job).unwrap_err().kind(), ErrorKind::Aborted);
    });
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_peer_info_is_refused_or_reads_back_alike(bytes in vec(any::<u8>(), 0..200)) {
        if let Some(contact) = Contact::decode(&bytes) {
            prop_assert!(Contact::decode(&contact.encode()) == Some(contact));
        }
    }

    #[test]
    fn a_contact_is_read_only_from_its_own_text(bytes in vec(1..=255u8, 34..400), noise in "[^0-9a-fA-F+]{1,3}") {
        let contact = Contact::decode(&bytes).unwrap();
        let text = contact.to_text();
        prop_assert_eq!(Contact::from_text(&format!("{text}\r\n")), Some(contact));
        prop_assert_eq!(Contact::from_text(&format!("{}{noise}{}", &text[..9], &text[9..])), None);
        prop_assert_eq!(Contact::from_text(&text[8..]), None);
    }
}
