//! Has a C++ compiler compare `kernels/abi.cuh` with the Rust declarations.

use std::io::Write;
use std::process::{Command, Stdio};

use ccl_core::{DataType, Op, Scalar};

use super::*;

pub struct Field {
    pub name: &'static str,
    pub type_name: &'static str,
    pub offset: usize,
    pub bytes: usize,
}

pub struct Struct {
    pub name: &'static str,
    pub bytes: usize,
    pub fields: &'static [Field],
}

macro_rules! describe {
    ($name:ty { $($field:ident: $type:ty),* }) => {
        $crate::kernel::abi::tests::Struct {
            name: stringify!($name),
            bytes: size_of::<$name>(),
            fields: &[$($crate::kernel::abi::tests::Field {
                name: stringify!($field),
                type_name: stringify!($type),
                offset: std::mem::offset_of!($name, $field),
                bytes: size_of::<$type>(),
            }),*],
        }
    };
}
pub(super) use describe;

const PROGRAMS: &[Struct] = &[
    describe!(Program<INLINE_PROGRAM_BYTES> { uploaded: u64, length: u64, bytes: [u8; INLINE_PROGRAM_BYTES] }),
    describe!(Program<SHORT_PROGRAM_BYTES> { uploaded: u64, length: u64, bytes: [u8; SHORT_PROGRAM_BYTES] }),
];

/// The Rust structs have no padding, so a field that only C++ has changes an offset or the size.
fn struct_conditions(Struct { name, bytes, fields }: &Struct) -> Vec<String> {
    let mut conditions = vec![format!("sizeof({name}) == {bytes}")];
    for Field { name: field, type_name, offset, bytes } in *fields {
        let element = format!("std::remove_extent_t<decltype({name}::{field})>");
        conditions.push(format!("offsetof({name}, {field}) == {offset}"));
        conditions.push(format!("sizeof({name}::{field}) == {bytes}"));
        conditions.push(match type_name.trim_start_matches('[').split(';').next().unwrap() {
            // C++ has pointers, enums and bools for these.
            "u8" | "u16" | "u32" | "u64" => format!("is_word<{element}>"),
            other => format!("std::is_same_v<{element}, {other}>"),
        });
    }
    conditions
}

/// The numbers that come from the core.
fn core_constants() -> Vec<(String, u64)> {
    let scalar = Scalar::from(1.0_f32);
    let ops = [
        ("SUM", Op::Sum),
        ("PROD", Op::Prod),
        ("MAX", Op::Max),
        ("MIN", Op::Min),
        ("AVG", Op::Avg),
        ("PREMULSUM", Op::PreMulSum(scalar)),
    ];
    let types = DataType::ALL.iter().map(|it| (format!("{it:?}").to_uppercase(), *it as u64));
    (ops.iter().map(|(name, op)| (name.to_string(), op.code().into())))
        .chain(types)
        .chain([("CHUNK_ALIGN".into(), ccl_core::schedule::CHUNK_ALIGN as u64)])
        .chain([("PART_ALIGN".into(), gpu::fused::PART_ALIGN as u64)])
        .chain([("sizeof(Signature)".into(), size_of::<Signature>() as u64)])
        .collect()
}

fn conditions() -> Vec<String> {
    let constants = [
        CONSTANTS,
        fault::CONSTANTS,
        pattern::CONSTANTS,
        access::CONSTANTS,
        location::CONSTANTS,
        form::CONSTANTS,
        direction::CONSTANTS,
        link_flag::CONSTANTS,
        record_kind::CONSTANTS,
        one_sided_shape::CONSTANTS,
    ];
    let structs = [
        state::STRUCTS,
        fused::STRUCTS,
        schedules::STRUCTS,
        messages::STRUCTS,
        one_sided::STRUCTS,
        PROGRAMS,
    ];
    let constants = constants.concat().into_iter().map(|(name, value)| (name.into(), value));
    (constants.chain(core_constants()).map(|(name, value)| format!("{name} == {value}ull")))
        .chain(structs.into_iter().flatten().flat_map(struct_conditions))
        .collect()
}

/// The compiler's errors, if `header` disagrees with this module.
fn compare(header: &str) -> Result<(), String> {
    let mut source = format!(
        "#include <cstddef>\n#include <type_traits>\n{header}\n\
         template <class T> constexpr bool is_word = std::is_scalar_v<T> && !std::is_floating_point_v<T>;\n"
    );
    for condition in conditions() {
        source += &format!("static_assert({condition}, \"{condition}\");\n");
    }
    let mut compiler = Command::new("c++")
        .args(["-std=c++17", "-fsyntax-only", "-w", "-xc++", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("nvcc needs a C++ compiler too");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    if output.status.success() {
        Ok(())
    } else {
        Err(String::from_utf8_lossy(&output.stderr).into())
    }
}

const HEADER: &str = include_str!("../../../kernels/abi.cuh");

#[test]
fn the_kernels_declare_the_same_fields_and_constants() {
    compare(HEADER).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn changes_that_keep_every_size_are_found() {
    for (old, new, named) in [
        ("u32 stop;\n  u32 hold;", "u32 hold;\n  u32 stop;", "offsetof(Status, stop)"),
        ("u32 ranks;", "float ranks;", "Arithmetic::ranks"),
        ("ONE_SHOT, TWO_SHOTS", "TWO_SHOTS, ONE_SHOT", "ONE_SHOT == 2"),
        ("F16, F32", "F32, F16", "F16 =="),
    ] {
        assert!(HEADER.contains(old), "{old}");
        let errors = compare(&HEADER.replace(old, new)).unwrap_err();
        assert!(errors.contains(named), "{errors}");
    }
}
