//! Puts measurements into a file of settings, and leaves the rest of it as it is.

use ccl::planning::{Rule, Tuning};
use ccl::raw::Collective;
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table, value};

/// What was measured. It replaces the rules for these calls on this many ranks and hosts, even
/// where the model's choice has needed no new rule.
pub struct Measured<'a> {
    pub tuning: &'a Tuning,
    pub collectives: &'a [Collective],
    pub ranks: usize,
    pub hosts: usize,
}

impl Measured<'_> {
    pub fn merge_into(&self, document: &mut DocumentMut) {
        let earlier = document.remove("tuning").and_then(|item| item.into_table().ok());
        let mut section = earlier.unwrap_or_default();
        section.set_implicit(true);
        section.set_dotted(false);
        for (name, speed) in [("within", self.tuning.within), ("across", self.tuning.across)] {
            if let (Some(latency), Some(overhead), Some(bandwidth)) =
                (speed.latency_ns, speed.overhead_ns, speed.bytes_per_us)
            {
                let figures = [
                    ("latency_ns", latency),
                    ("overhead_ns", overhead),
                    ("bytes_per_us", bandwidth),
                ];
                section[name] =
                    Table::from_iter(figures.map(|(key, it)| (key, i64::from(it)))).into();
            }
        }
        let rules = section.remove("rule").and_then(|item| item.into_array_of_tables().ok());
        let kept = rules.into_iter().flatten().filter(|rule| !self.replaces(rule));
        let rules = ArrayOfTables::from_iter(kept.chain(self.tuning.rules.iter().map(rule_table)));
        section["rule"] = Item::ArrayOfTables(rules);
        document["tuning"] = section.into();
    }

    fn replaces(&self, rule: &Table) -> bool {
        let number = |key| match rule.get(key)?.as_str() {
            Some(text) => text.trim().parse().ok(),
            None => usize::try_from(rule[key].as_integer()?).ok(),
        };
        let collective = rule.get("collective").and_then(|it| it.as_str()?.trim().parse().ok());
        (number("ranks"), number("hosts")) == (Some(self.ranks), Some(self.hosts))
            && collective.is_some_and(|collective| self.collectives.contains(&collective))
    }
}

fn rule_table(rule: &Rule) -> Table {
    let mut table = Table::new();
    table["collective"] = value(rule.collective.to_string());
    table["ranks"] = value(rule.ranks as i64);
    table["hosts"] = value(rule.hosts as i64);
    if rule.max_bytes != usize::MAX {
        table["max_bytes"] = value(rule.max_bytes as i64);
    }
    table["algorithm"] = value(rule.algorithm.to_string());
    table
}

#[cfg(test)]
mod tests {
    use ccl::Settings;
    use ccl::planning::Algorithm;

    use super::*;

    #[test]
    fn only_what_was_measured_again_is_replaced_however_the_file_is_laid_out() {
        let rule = |ranks| {
            format!("collective = 'AllReduce', ranks = {ranks}, hosts = 1, algorithm = 'star'")
        };
        let table = |ranks| format!("[[tuning.rule]]\n{}\n", rule(ranks).replace(", ", "\n"));
        let inline = format!("[{{{}}}, {{{}}}]", rule("'4'"), rule("8"));
        let mut tuning = Tuning::default();
        tuning.within.latency_ns = Some(1);
        (tuning.within.overhead_ns, tuning.within.bytes_per_us) = (Some(2), Some(3));
        tuning.rules = vec![Rule::new(Collective::AllReduce, 4, 1, Algorithm::Ring)];
        let measured =
            Measured { tuning: &tuning, collectives: &[Collective::AllReduce], ranks: 4, hosts: 1 };
        for layout in [
            format!(
                "{}[variables]\nCCL_A = 1\n{}[tuning.across]\nlatency_ns = 9",
                table("4"),
                table("8")
            ),
            format!("tuning = {{ across = {{ latency_ns = 9 }}, within = {{}}, rule = {inline} }}"),
            format!(
                "tuning.across.latency_ns = 9\ntuning.within.latency_ns = 9\ntuning.rule = {inline}"
            ),
        ] {
            let mut document = format!("timeout = 5 # ours\n{layout}").parse().unwrap();
            measured.merge_into(&mut document);
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, document.to_string()).unwrap();
            let lookup =
                |name: &str| (name == "CCL_CONFIG").then(|| file.path().display().to_string());
            let merged = Settings::from_lookup(lookup).unwrap().tuning;
            assert!(document.to_string().starts_with("timeout = 5 # ours\n"), "{document}");
            assert_eq!((merged.within, merged.across.latency_ns), (tuning.within, Some(9)));
            let rules: Vec<_> = merged.rules.iter().map(|it| (it.ranks, it.algorithm)).collect();
            assert_eq!(rules, [(8, Algorithm::Star), (4, Algorithm::Ring)], "{document}");
        }
    }
}
