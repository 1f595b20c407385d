//! A service whose data is spread over the ranks of a job. A client sends rank 0 a word on a line,
//! and learns how often it occurs in all shards together.
//!
//! ```text
//! ccl run -n 3 -- ccl-tokio-service 127.0.0.1:7000 FILE
//! ```
//!
//! Each rank has one thread, which goes on serving while ccl's calls are awaited.

#[cfg(test)]
mod tests;

use std::error::Error;

use ccl::{Builder, Communicator, Op, Request};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};

const MAX_LINE_BYTES: usize = 64;

type Query = (String, oneshot::Sender<u64>);

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, address, file] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("give an address to listen at, and a text file".into());
    };
    let text = std::fs::read_to_string(file)?;
    let comm = Builder::new().start().await?;
    if comm.rank() == 0 {
        lead(&comm, &text, TcpListener::bind(address).await?).await?;
    } else {
        follow(&comm, &text).await?;
    }
    Ok(())
}

/// All ranks call this together. Rank 0's `word` counts.
async fn count(comm: &Communicator, text: &str, word: &str) -> ccl::Result<u64> {
    let mut padded = word.as_bytes().to_vec();
    padded.resize(MAX_LINE_BYTES, b' ');
    let padded = comm.start(padded, |word| Request::broadcast(word, 0)).await?;

    let shard = text.lines().skip(comm.rank()).step_by(comm.size());
    let words = shard.flat_map(str::split_whitespace);
    let here = words.filter(|it| it.as_bytes() == padded.trim_ascii()).count() as u64;
    Ok(comm.start_all_reduce(vec![here], Op::Sum).await?[0])
}

/// Ends with an error when rank 0 has gone.
async fn follow(comm: &Communicator, text: &str) -> ccl::Result<()> {
    loop {
        count(comm, text, "").await?;
    }
}

/// Clients are served side by side, and their queries pass through one queue, since all ranks
/// must make their calls in one order.
async fn lead(comm: &Communicator, text: &str, listener: TcpListener) -> ccl::Result<()> {
    let (queries, mut queue) = mpsc::channel::<Query>(16);
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(serve(client, queries.clone()));
        }
    });
    while let Some((word, reply)) = queue.recv().await {
        _ = reply.send(count(comm, text, &word).await?);
    }
    Ok(())
}

/// An empty line is a health check, which needs no other rank.
async fn serve(client: TcpStream, queries: mpsc::Sender<Query>) -> Option<()> {
    let mut client = BufReader::new(client);
    loop {
        let mut line = String::new();
        (&mut client).take(MAX_LINE_BYTES as u64).read_line(&mut line).await.ok()?;
        let answer = match line.strip_suffix('\n')?.trim() {
            "" => "alive".into(),
            word => {
                let (reply, answer) = oneshot::channel();
                queries.send((word.into(), reply)).await.ok()?;
                answer.await.ok()?.to_string()
            }
        };
        client.write_all(format!("{answer}\n").as_bytes()).await.ok()?;
    }
}
