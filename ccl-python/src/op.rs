//! Reduction operators by name, for each kind of element.

use std::marker::PhantomData;
use std::ops::{BitAnd, BitOr, BitXor};

use bytemuck::Pod;
use ccl::{DataType, Op, Reduction};

use crate::array::Element;
use crate::error::{Failure, Result};

const NAMES: [&str; 8] = ["sum", "prod", "max", "min", "avg", "and", "or", "xor"];

pub fn parse(text: &str, element: Element) -> Result<Op> {
    let name = NAMES.into_iter().find(|name| name.eq_ignore_ascii_case(text.trim()));
    let name = name.ok_or_else(|| {
        let remedy = format_args!("name one of {}", NAMES.join(", "));
        Failure::invalid(format_args!("there is no operator {text:?}"), remedy)
    })?;
    apply(name, element).ok_or_else(|| {
        let problem = format_args!("{name:?} cannot reduce {}", element.name());
        Failure::invalid(problem, "convert the array, or use another operator")
    })
}

fn apply(name: &str, element: Element) -> Option<Op> {
    use DataType::*;
    match (element, name) {
        // A true sum of bytes could wrap to false, and would not be 0 or 1.
        (Element::Bool, "sum" | "max" | "or") => Some(Op::Max),
        (Element::Bool, "prod" | "min" | "and") => Some(Op::Min),
        (Element::Bool, _) => bitwise::<u8>(name),
        (_, "sum") => Some(Op::Sum),
        (_, "avg") => Some(Op::Avg),
        (Element::Complex(_), _) => None,
        (_, "prod") => Some(Op::Prod),
        (_, "max") => Some(Op::Max),
        (_, "min") => Some(Op::Min),
        (Element::Number(I8 | U8), _) => bitwise::<u8>(name),
        (Element::Number(I16 | U16), _) => bitwise::<u16>(name),
        (Element::Number(I32 | U32), _) => bitwise::<u32>(name),
        (Element::Number(I64 | U64), _) => bitwise::<u64>(name),
        (Element::Number(_), _) => None,
    }
}

macro_rules! bitwise {
    ($($reduction:ident, $name:literal, $bound:ident, $operator:tt;)*) => {
        $(
            struct $reduction<T>(PhantomData<T>);

            impl<T: Pod + $bound<Output = T>> Reduction for $reduction<T> {
                type Element = T;
                const NAME: &'static str = $name;

                fn combine(left: T, right: T) -> T {
                    left $operator right
                }
            }
        )*

        fn bitwise<T: Pod $(+ $bound<Output = T>)*>(name: &str) -> Option<Op> {
            match name {
                $($name => Some(Op::custom::<$reduction<T>>()),)*
                _ => None,
            }
        }
    };
}

bitwise! {
    And, "and", BitAnd, &;
    Or, "or", BitOr, |;
    Xor, "xor", BitXor, ^;
}
