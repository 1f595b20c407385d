//! A lobby leaves out the processes that die or freeze, and never keeps its leader waiting.

use alloc::vec;
use alloc::vec::Vec;
use core::time::Duration;

use super::super::LobbyMessage::{
    self, Admit, Admitted, Attend, Heartbeat, Present, RollCall, Status, Wait,
};
use super::super::lobby::Lobby;

const MEMBER: u64 = 1;
const LEADER: u64 = 2;

type Outputs = Vec<(u64, Option<LobbyMessage>)>;

fn say(lobby: &mut Lobby, connection: u64, message: &LobbyMessage, seconds: u64) -> Outputs {
    let now = Duration::from_secs(seconds);
    lobby.receive(connection, &message.encode(), now);
    lobby.take_outputs(now)
}

/// Connections 10, 11 and 12 wait, as ranks 2, 1 and 0.
fn lobby_of_three() -> Lobby {
    let mut lobby = Lobby::new(Duration::from_secs(30));
    say(&mut lobby, MEMBER, &Attend, 0);
    (0..3).for_each(|rank| _ = say(&mut lobby, 12 - rank as u64, &Wait { rank }, 0));
    lobby
}

fn admit(count: Option<usize>) -> LobbyMessage {
    Admit { key: 7, members: vec![vec![0]], count }
}

fn admitted(newcomers: &[u8]) -> (u64, Option<LobbyMessage>) {
    let directory = [0].iter().chain(newcomers).map(|it| vec![*it]).collect();
    (LEADER, Some(Admitted { key: 7, directory }))
}

fn answer(lobby: &mut Lobby, connection: u8) -> Outputs {
    say(lobby, connection.into(), &Present { peer_info: vec![connection] }, 0)
}

#[test]
fn newcomers_come_in_order_of_rank_and_a_frozen_one_is_left_out() {
    let mut lobby = lobby_of_three();
    assert!(say(&mut lobby, LEADER, &admit(None), 0).contains(&(11, Some(RollCall))));
    assert_eq!([answer(&mut lobby, 10), answer(&mut lobby, 12)], [[], []]);
    let outputs = say(&mut lobby, LEADER, &Heartbeat, 1);
    assert!(outputs.contains(&admitted(&[12, 10])) && outputs.contains(&(11, None)));
}

#[test]
fn peer_info_of_an_impossible_length_is_refused() {
    for peer_info in [vec![], vec![0; 5000]] {
        let mut lobby = lobby_of_three();
        let members = vec![peer_info.clone()];
        assert!(
            say(&mut lobby, 9, &Admit { key: 7, members, count: None }, 0).contains(&(9, None))
        );
        say(&mut lobby, LEADER, &admit(None), 0);
        assert!(say(&mut lobby, 10, &Present { peer_info }, 0).contains(&(10, None)));
    }
}

#[test]
fn a_process_that_dies_after_its_answer_is_left_out() {
    let mut lobby = lobby_of_three();
    say(&mut lobby, LEADER, &admit(None), 0);
    answer(&mut lobby, 10);
    [10, 11].into_iter().for_each(|connection| lobby.closed(connection));
    assert!(answer(&mut lobby, 12).contains(&admitted(&[12])));
}

#[test]
fn a_count_is_met_exactly_or_not_at_all() {
    let mut lobby = lobby_of_three();
    assert_eq!(say(&mut lobby, LEADER, &admit(Some(4)), 0), [admitted(&[])]);
    say(&mut lobby, LEADER, &admit(Some(2)), 0);
    lobby.closed(11);
    let outputs = answer(&mut lobby, 12);
    assert!(outputs.contains(&admitted(&[])) && outputs.contains(&(12, None)));
}

#[test]
fn the_job_is_over_when_its_last_member_is_silent() {
    let mut lobby = lobby_of_three();
    let outputs = say(&mut lobby, 10, &Heartbeat, 31);
    assert_eq!(outputs.last(), Some(&(10, Some(Status { is_running: false, waiting: 1 }))));
}

#[test]
fn a_frame_that_is_cut_short_closes_its_connection() {
    let frame = admit(Some(1)).encode();
    for length in 0..frame.len() {
        let mut lobby = lobby_of_three();
        lobby.receive(LEADER, &frame[..length], Duration::ZERO);
        assert_eq!(lobby.take_outputs(Duration::ZERO), [(LEADER, None)]);
    }
}
