//! The report for people.

use ccl::raw::Collective;
use ccl::{CallTotals, Statistics};

use super::sample::View;
use super::slowest::Slowest;
use crate::running::title;

pub fn report(views: &[View<'_>]) -> String {
    let text = views.iter().map(communicator).collect::<Vec<_>>().join("\n");
    // Host names come from peers, and must not send escape sequences to the terminal.
    text.replace(|c: char| c.is_control() && c != '\n', "?")
}

fn communicator(view: &View<'_>) -> String {
    let title = title(view.id, &view.name.replace('\n', "?"));
    let survey = match view.survey {
        Ok(survey) => survey,
        Err(reason) => return format!("{title}\n  {reason}\n"),
    };
    let plural = if survey.size == 1 { "" } else { "s" };
    let mut lines: Vec<_> = Collective::ALL.iter().filter_map(|it| rates(view, *it)).collect();
    lines.extend(view.slowest.zip(view.interval()).map(
        |(Slowest { rank, share_lost }, seconds)| {
            let label = view.responses.get(&rank).map(|it| &it.label).filter(|it| !it.is_empty());
            let label = label.map(|label| format!(" ({label})")).unwrap_or_default();
            let percent = 100.0 * share_lost;
            format!(
                "rank {rank}{label} is the slowest: the others lost {percent:.0}% of the last \
             {seconds:.1} s waiting for it"
            )
        },
    ));
    lines.extend(survey.failure.iter().map(|problem| format!("it has failed: {problem}")));
    let lines: String = lines.iter().flat_map(|line| ["  ", line, "\n"]).collect();
    format!("{title}, {} rank{plural}\n{}{lines}", survey.size, survey.text)
}

/// The mean over the ranks.
fn rates(view: &View<'_>, collective: Collective) -> Option<String> {
    let seconds = view.interval()? * view.changes.len() as f64;
    let rate = |field: fn(CallTotals) -> f64| {
        let change = |(before, after): &(&Statistics, &Statistics)| {
            (field(after.of(collective)) - field(before.of(collective))).max(0.0)
        };
        view.changes.iter().map(change).sum::<f64>() / seconds
    };
    let (calls, megabytes) = (rate(|it| it.calls as f64), rate(|it| it.bytes as f64) / 1e6);
    let percent = 100.0 * rate(|it| it.time.as_secs_f64());
    (calls > 0.0).then(|| {
        format!(
            "{collective}: {calls:.1} calls/s, {megabytes:.2} MB/s and {percent:.0}% of the time, \
             per rank"
        )
    })
}
