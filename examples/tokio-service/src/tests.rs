use std::net::SocketAddr;
use std::time::Duration;

use tokio::time::timeout;

use super::*;

const TEXT: &str = "to be\nor not\nto be\nthat is\nto ask";
const DEADLINE: Duration = Duration::from_secs(120);

async fn ask(service: SocketAddr, word: &str) -> String {
    let mut client = BufReader::new(TcpStream::connect(service).await.unwrap());
    client.write_all(format!("{word}\r\n").as_bytes()).await.unwrap();
    let mut answer = String::new();
    timeout(DEADLINE, client.read_line(&mut answer)).await.unwrap().unwrap();
    answer.trim().into()
}

/// All ranks and all clients share one thread, so any call that blocked it would hang the test.
#[tokio::test(flavor = "current_thread")]
async fn it_serves_while_a_rank_is_late() {
    let [first, second, third] = Builder::local(3).unwrap().try_into().unwrap();
    let (first, second, late) =
        tokio::try_join!(first.start(), second.start(), third.start()).unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let service = listener.local_addr().unwrap();
    let leader = tokio::spawn(async move { lead(&first, TEXT, listener).await });
    let follower = tokio::spawn(async move { follow(&second, TEXT).await });

    let queries = ["to", "be", "question"].map(|word| tokio::spawn(ask(service, word)));
    for _ in 0..10 {
        assert_eq!(ask(service, "").await, "alive");
    }
    assert!(queries.iter().all(|query| !query.is_finished()));

    tokio::spawn(async move { follow(&late, TEXT).await });
    for (query, expected) in queries.into_iter().zip(["3", "2", "0"]) {
        assert_eq!(query.await.unwrap(), expected);
    }

    leader.abort();
    let error = timeout(DEADLINE, follower).await.unwrap().unwrap().unwrap_err();
    assert_eq!(error.peer(), Some(0), "{error}");
}
