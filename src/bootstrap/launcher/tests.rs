use super::*;

/// The position and root that these variables lead to.
fn resolve(pairs: &[(&str, &str)]) -> Result<((usize, usize), String)> {
    let lookup = |name: &str| pairs.iter().find(|pair| pair.0 == name).map(|pair| pair.1.into());
    let position = position(Variables(&lookup))?;
    let settings = Settings::from_lookup(lookup)?;
    Ok(match location(Variables(&lookup), position, (&settings, false), &Health::default())? {
        RootLocation::Address(FixedRoot { address, tag, .. }) => {
            (position, format!("{address} {tag}"))
        }
        other => (position, format!("{other:?}")),
    })
}

const SRUN: [(&str, &str); 5] = [
    ("SLURM_PROCID", "2"),
    ("SLURM_STEP_NUM_TASKS", "4"),
    ("SLURM_STEP_NODELIST", "gpu[07-09]"),
    ("SLURM_JOB_ID", "77"),
    ("SLURM_STEP_ID", "0"),
];

#[test]
fn the_innermost_launcher_wins() {
    let torch =
        [("RANK", "5"), ("WORLD_SIZE", "8"), ("MASTER_ADDR", "fd00::1"), ("MASTER_PORT", "29500")];
    let found = resolve(&[&SRUN[..], &torch].concat()).unwrap();
    assert_eq!(found, ((5, 8), "[fd00::1]:29501 29500".into()));
    let ccl = [("CCL_RANK", " 1"), ("CCL_WORLD_SIZE", "2\r"), ("CCL_ROOT", "FILE: /tmp/a b")];
    let found = resolve(&[&SRUN[..], &torch, &ccl].concat()).unwrap();
    assert_eq!(found, ((1, 2), r#"File("/tmp/a b")"#.into()));
}

#[test]
fn slurm_steps_have_their_own_ports_and_tags() {
    let (position, first) = resolve(&SRUN).unwrap();
    let (_, second) = resolve(&[&[("SLURM_STEP_ID", "1")], &SRUN[..]].concat()).unwrap();
    assert_eq!(position, (2, 4));
    assert!(first.starts_with("gpu07:") && first.ends_with(" 77.0"), "{first}");
    assert_ne!(first.split(' ').next(), second.split(' ').next());
    let (_, chosen) = resolve(&[&[("NCCL_COMM_ID", "head:9")], &SRUN[..]].concat()).unwrap();
    assert_eq!(chosen, "head:9 77.0");
}

#[test]
fn a_node_list_gives_its_first_host() {
    for (list, host) in [("a", "a"), ("a,b[1-2]", "a"), ("r[01-04,7]n[3,5]x,c", "r01n3x")] {
        assert_eq!(slurm::first_host(list).as_deref(), Some(host));
    }
    assert_eq!(slurm::first_host("a[1-"), None);
}

#[test]
fn missing_and_bad_variables_are_named() {
    let problem = |pairs: &[_]| resolve(pairs).unwrap_err().problem().to_owned();
    // A batch script is not a step.
    assert!(problem(&[("SLURM_PROCID", "0"), ("SLURM_NTASKS", "4")]).contains("not started"));
    assert_eq!(problem(&[("CCL_RANK", "0")]), "CCL_WORLD_SIZE is not set");
    assert_eq!(problem(&[("CCL_RANK", "0"), ("CCL_WORLD_SIZE", "2")]), "CCL_ROOT is not set");
    assert_eq!(problem(&[("CCL_RANK", "-1"), ("CCL_WORLD_SIZE", "2")]), r#"CCL_RANK is "-1""#);
    assert!(problem(&[("CCL_RANK", "2"), ("CCL_WORLD_SIZE", "2")]).starts_with("CCL_RANK is 2"));
}

#[test]
fn the_folder_of_intels_oneccl_is_no_root() {
    let intel = [("CCL_ROOT", "/opt/intel/oneapi/ccl/2021.13"), ("CCL_WORLD_SIZE", "9")];
    assert_eq!(resolve(&[&SRUN[..], &intel].concat()), resolve(&SRUN));
    let by_hand = [intel[0], intel[1], ("CCL_RANK", "1")];
    assert!(resolve(&by_hand).unwrap_err().problem().contains("as Intel's oneAPI sets it"));
    let run = resolve(&[&by_hand[..], &[("CCL_RUN_ROOT", "file:/a")]].concat());
    assert_eq!(run.unwrap(), ((1, 9), r#"File("/a")"#.into()));
}

#[test]
fn a_port_that_ccl_chooses_for_a_root_is_in_the_range() {
    let port = |launcher: &[_], range| -> u16 {
        let (_, root) = resolve(&[launcher, &[("CCL_PORT_RANGE", range)]].concat()).unwrap();
        root.split([':', ' ']).nth(1).unwrap().parse().unwrap()
    };
    let torch = [("RANK", "1"), ("WORLD_SIZE", "2"), ("MASTER_ADDR", "a"), ("MASTER_PORT", "900")];
    assert_eq!([port(&torch, "900-903"), port(&torch, "899-900")], [901, 899]);
    let reserved = [&SRUN[..], &[("SLURM_STEP_RESV_PORTS", "12000-12003")]].concat();
    assert_eq!(port(&reserved, "1-65535"), 12000);
    for launcher in [&torch[..], &SRUN, &reserved] {
        assert!((5000..5025).contains(&port(launcher, "5000 - 5099")));
    }
}
