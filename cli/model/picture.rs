//! A plan as an SVG picture: a bar for each candidate, then the chosen schedule's messages. No text
//! in it comes from the user, so none needs escaping.

use std::collections::BTreeSet;
use std::fmt::{Display, Write};

use ccl::planning::{Algorithm, Candidate, Planner};
use ccl::raw::Call;
use ccl_core::schedule::{CHUNK_ALIGN, Layout};

use super::graph::ScheduleGraph;
use super::hardware::{Hardware, Message, Work};
use super::{counted, protocol_and_kernel, replay};

const MAX_BARS: usize = 8;
const MAX_ROWS: usize = 32;
const MAX_HOPS: usize = 32;
const WIDTH: usize = 900;
const MARGIN: usize = 20;
const LEFT: usize = 150;
const LINE: usize = 20;
const ROW: usize = 28;

const WITHIN: &str = "#0072b2";
const ACROSS: &str = "#d55e00";
const PALE: &str = "#c4ccd4";

/// Hardware on which every message takes one hop and nothing else takes time.
#[derive(Default)]
struct Hops {
    rows: usize,
    /// The hop, the sender's row and the receiver's. Ranks that have no row share the last.
    messages: BTreeSet<(usize, usize, usize)>,
    reductions: BTreeSet<(usize, usize)>,
    row_of: Vec<usize>,
}

impl Hardware for Hops {
    fn work(&mut self, work: Work, _: impl Iterator<Item = Message>, now: f64) -> f64 {
        let Work { rank, reduced, .. } = work;
        if reduced > 0.0 && now as usize <= MAX_HOPS && self.row_of[rank] < self.rows {
            self.reductions.insert((now as usize, self.row_of[rank]));
        }
        now
    }

    fn transfer(&mut self, message: Message, now: f64) -> f64 {
        let (from, to) = (self.row_of[message.from], self.row_of[message.to]);
        if from != to && (now as usize) < MAX_HOPS {
            self.messages.insert((now as usize, from, to));
        }
        now + 1.0
    }
}

#[derive(Default)]
struct Canvas {
    body: String,
    /// How far down the drawing has got.
    y: usize,
}

pub fn draw(heading: &[String], planner: &Planner, call: &Call) -> String {
    let mut canvas = Canvas { y: MARGIN, ..Canvas::default() };
    canvas.title(&heading[0]);
    heading[1..].iter().for_each(|line| canvas.line(line));
    let candidates = planner.candidates(call);
    if planner.gpu_limits().is_some() {
        let plan = candidates[0].plan;
        let [protocol, kernel] = protocol_and_kernel(plan);
        let blocks = counted(plan.blocks.into(), "thread block");
        canvas.line(format_args!("kernel: {kernel}, with {protocol} on {blocks}"));
    }
    canvas.bars(&candidates);
    canvas.schedule(candidates[0].plan.algorithm, call, planner);
    let (height, body) = (canvas.y + MARGIN, canvas.body);
    let head = |id, colour| {
        format!(
            "<marker id='{id}' viewBox='0 0 8 6' refX='13' refY='3' markerWidth='7' markerHeight='6' \
             orient='auto'><path d='M0 0L8 3L0 6z' fill='{colour}'/></marker>"
        )
    };
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{WIDTH}' height='{height}' \
         viewBox='0 0 {WIDTH} {height}' font-family='sans-serif' font-size='13'>\n\
         <defs>{}{}</defs>\n<rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n",
        head("within", WITHIN),
        head("across", ACROSS),
    )
}

impl Canvas {
    fn text(&mut self, x: usize, y: usize, style: &str, text: impl Display) {
        _ = writeln!(self.body, "<text x='{x}' y='{}' {style}>{text}</text>", y + 4);
    }

    fn title(&mut self, text: impl Display) {
        self.text(MARGIN, self.y, "font-weight='bold' font-size='15'", text);
        self.y += LINE + 4;
    }

    fn line(&mut self, text: impl Display) {
        self.text(MARGIN, self.y, "", text);
        self.y += LINE;
    }

    fn rectangle(&mut self, [x, y, width, height]: [usize; 4], colour: &str) {
        let size = format_args!("width='{width}' height='{height}'");
        _ = writeln!(self.body, "<rect x='{x}' y='{y}' {size} fill='{colour}'/>");
    }

    fn arrow(&mut self, [x1, y1]: [usize; 2], [x2, y2]: [usize; 2], is_within: bool) {
        let (id, colour) = if is_within { ("within", WITHIN) } else { ("across", ACROSS) };
        let style = format_args!("stroke='{colour}' stroke-opacity='.7' marker-end='url(#{id})'");
        _ = writeln!(self.body, "<line x1='{x1}' y1='{y1}' x2='{x2}' y2='{y2}' {style}/>");
    }

    fn dot(&mut self, [x, y]: [usize; 2], reduces: bool) {
        let fill = if reduces { "black" } else { "white" };
        _ = writeln!(self.body, "<circle cx='{x}' cy='{y}' r='4' fill='{fill}' stroke='black'/>");
    }

    fn bars(&mut self, candidates: &[Candidate]) {
        let shown = &candidates[..candidates.len().min(MAX_BARS)];
        self.y += LINE;
        self.title(format_args!(
            "Modelled time: {} of {} candidates",
            shown.len(),
            candidates.len()
        ));
        let micros = |candidate: &Candidate| candidate.time.as_secs_f64() * 1e6;
        // One hopeless candidate must not shrink the others to nothing.
        let scale = shown.iter().map(micros).fold(0.0, f64::max).min(10.0 * micros(&shown[0]));
        for (index, candidate) in shown.iter().enumerate() {
            let length =
                ((micros(candidate) / scale).min(1.0) * (WIDTH - LEFT - 290) as f64) as usize;
            self.text(LEFT - 10, self.y, "text-anchor='end'", candidate.plan.algorithm);
            self.rectangle(
                [LEFT, self.y - 7, length, 14],
                if index == 0 { "#009e73" } else { PALE },
            );
            let note = match index {
                0 => ", chosen",
                _ if candidate.has_many_peers => ", needs too many links",
                _ if micros(candidate) > scale => ", off the scale",
                _ => "",
            };
            self.text(
                LEFT + length + 8,
                self.y,
                "",
                format_args!("{:.1} us{note}", micros(candidate)),
            );
            self.y += LINE;
        }
    }

    fn schedule(&mut self, algorithm: Algorithm, call: &Call, planner: &Planner) {
        let topology = planner.topology();
        self.y += LINE;
        self.title(format_args!("The messages in one round of {algorithm}"));
        let Some(graph) = ScheduleGraph::new(algorithm, call, planner) else {
            return self.line("There are too many to draw. Try fewer ranks.");
        };
        let mut ranks: Vec<_> = (0..topology.ranks()).collect();
        ranks.sort_by_key(|&rank| topology.host_of(rank));
        ranks.truncate(MAX_ROWS);
        let rows = ranks.len();
        let mut hops = Hops { rows, row_of: vec![rows; topology.ranks()], ..Hops::default() };
        ranks.iter().enumerate().for_each(|(row, &rank)| hops.row_of[rank] = row);
        // With a chunk in every block, each reduction shows.
        let mut full = call.clone();
        full.counts = ccl::raw::Counts::Even(graph.parts as usize * CHUNK_ALIGN);
        let layout = Layout::new(&full, graph.parts, CHUNK_ALIGN);
        let length = replay::run(&graph, layout, 1, 1, &mut hops)[0] as usize;

        let (columns, top) = (length.clamp(1, MAX_HOPS), self.y + ROW);
        let at = |hop, row| [LEFT + hop * (WIDTH - LEFT - 2 * MARGIN) / columns, top + row * ROW];
        let host = |row: usize| ranks.get(row).map(|&rank| topology.host_of(rank));
        for row in 0..rows + usize::from(rows < topology.ranks()) {
            self.y = top + row * ROW;
            if host(row).is_some_and(|host| host % 2 == 0) {
                self.rectangle([MARGIN, self.y - ROW / 2, WIDTH - 2 * MARGIN, ROW], "#f0f3f6");
            }
            if let Some(number) = host(row).filter(|_| row == 0 || host(row - 1) != host(row)) {
                self.text(MARGIN + 4, self.y, "fill='#555'", format_args!("host {number}"));
            }
            let label = ranks.get(row).map_or("other ranks".into(), |rank| format!("rank {rank}"));
            self.text(LEFT - 10, self.y, "text-anchor='end'", label);
            self.rectangle([LEFT, self.y, WIDTH - LEFT - 2 * MARGIN, 1], PALE);
        }
        self.text(LEFT - 10, top - ROW, "text-anchor='end' fill='#555'", "hop");
        for hop in 0..=columns {
            self.text(at(hop, 0)[0], top - ROW, "text-anchor='middle' fill='#555'", hop);
        }
        let mut stops = BTreeSet::new();
        for &(hop, from, to) in &hops.messages {
            let is_within = host(from) == host(to) || topology.hosts() == 1;
            self.arrow(at(hop, from), at(hop + 1, to), is_within);
            stops.extend([(hop, from), (hop + 1, to)]);
        }
        for stop in stops {
            self.dot(at(stop.0, stop.1), hops.reductions.contains(&stop));
        }
        self.legend(length);
    }

    fn legend(&mut self, hops: usize) {
        self.y += ROW + 8;
        for (x, is_within, text) in
            [(LEFT, true, "within a host"), (LEFT + 160, false, "between hosts")]
        {
            self.arrow([x, self.y], [x + 40, self.y], is_within);
            self.text(x + 44, self.y, "", text);
        }
        for (x, reduces, text) in [(LEFT + 330, true, "reduces"), (LEFT + 420, false, "copies")] {
            self.dot([x, self.y], reduces);
            self.text(x + 10, self.y, "", text);
        }
        if hops > MAX_HOPS {
            let text = format_args!("{MAX_HOPS} of {hops} hops shown");
            self.text(WIDTH - MARGIN, self.y, "text-anchor='end'", text);
        }
    }
}
