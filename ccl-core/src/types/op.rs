//! Reduction operators.

use crate::types::{CustomOp, DataType, Element, Reduction};

/// How a reduction combines the ranks' values. Integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias("ncclRedOp_t", "ReduceOp"))]
pub enum Op {
    /// The sum.
    Sum,
    /// The product.
    Prod,
    /// The largest value. A NaN loses to a number, and +0 is above -0.
    Max,
    /// The smallest value. A NaN loses to a number, and -0 is below +0.
    Min,
    /// The sum divided by the rank count, toward zero for integers.
    Avg,
    /// The sum, after each rank has multiplied its values by a scalar of its own.
    #[doc(alias = "ncclRedOpCreatePreMulSum")]
    PreMulSum(Scalar),
    /// A user-defined reduction, for host buffers. See [`Op::custom`].
    Custom(CustomOp),
}

impl Op {
    pub(crate) const NAMES: [&'static str; 7] =
        ["sum", "prod", "max", "min", "avg", "mulsum", "custom"];

    /// The operator that reduces by `R`.
    pub const fn custom<R: Reduction>() -> Self {
        Self::Custom(CustomOp::of::<R>())
    }

    /// The operator's number: NCCL's, 5 for any pre-multiplied sum and 6 for any custom one.
    pub const fn code(self) -> u8 {
        match self {
            Self::Sum => 0,
            Self::Prod => 1,
            Self::Max => 2,
            Self::Min => 3,
            Self::Avg => 4,
            Self::PreMulSum(_) => 5,
            Self::Custom(_) => 6,
        }
    }

    /// The operator's name as nccl-tests spells it.
    pub const fn name(self) -> &'static str {
        Self::NAMES[self.code() as usize]
    }
}

/// One element of any type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Scalar {
    data_type: DataType,
    bytes: [u8; 8],
}

impl Scalar {
    /// Reads one element from the start of `bytes`, or gives `None` if they are too few.
    pub fn from_bytes(data_type: DataType, bytes: &[u8]) -> Option<Self> {
        let mut scalar = Self { data_type, bytes: [0; 8] };
        scalar.bytes[..data_type.size()].copy_from_slice(bytes.get(..data_type.size())?);
        Some(scalar)
    }

    /// The element's type.
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// The element's bytes, followed by zeros.
    pub fn to_bytes(self) -> [u8; 8] {
        self.bytes
    }
}

impl<T: Element> From<T> for Scalar {
    fn from(value: T) -> Self {
        let mut bytes = [0; 8];
        bytes[..size_of::<T>()].copy_from_slice(bytemuck::bytes_of(&value));
        Self { data_type: T::DATA_TYPE, bytes }
    }
}
