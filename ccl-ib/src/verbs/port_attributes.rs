//! A port's attributes, with the speed that only newer releases of libibverbs report.

use std::io;
use std::mem::offset_of;

use super::{Device, check_status, sys};

/// The place of `active_speed_ex`, for which older headers have no name.
const EXTENDED_SPEED_WORD: usize = 13;

#[repr(C)]
union Buffer {
    attributes: sys::ibv_port_attr,
    words: [u32; EXTENDED_SPEED_WORD + 1],
}

type Query = unsafe extern "C" fn(*mut sys::ibv_context, u8, *mut Buffer, usize) -> i32;

impl Device {
    /// The attributes, and the speed in bytes per microsecond.
    pub(super) fn query_port(&self, number: u8) -> io::Result<(sys::ibv_port_attr, u32)> {
        let context = self.context.as_ptr();
        // SAFETY: all fields are integers. The extended query writes no more than the length that
        // it is given, and the exported one writes the oldest and shortest form of the struct.
        let (port, extended_speed) = unsafe {
            let mut buffer: Buffer = std::mem::zeroed();
            check_status(match self.extended_query() {
                Some(query) => query(context, number, &mut buffer, size_of::<Buffer>()),
                None => sys::ibv_query_port(context, number, (&raw mut buffer).cast()),
            })?;
            (buffer.attributes, buffer.words[EXTENDED_SPEED_WORD])
        };
        let speed = if extended_speed == 0 { port.active_speed.into() } else { extended_speed };
        Ok((port, bytes_per_us(port.active_width, speed)))
    }

    /// The provider's function, which C reaches through an inline wrapper. The extended context
    /// ends with the plain one and grows at its start, so offsets from its end never change.
    fn extended_query(&self) -> Option<Query> {
        use sys::verbs_context as Extended;
        let (context, end) = (self.context.as_ptr(), offset_of!(Extended, context));
        let query = offset_of!(Extended, query_port);
        // SAFETY: the context is open. The marker says that it is part of an extended one, whose
        // size then says whether that has the field.
        unsafe {
            ((*context).abi_compat.addr() == usize::MAX).then_some(())?;
            let size = context.byte_sub(end - offset_of!(Extended, sz)).cast::<usize>().read();
            (size >= size_of::<Extended>() - query).then_some(())?;
            context.byte_sub(end - query).cast::<Option<Query>>().read()
        }
    }
}

fn bytes_per_us(width: u8, speed: u32) -> u32 {
    // Both fields have one bit set. Speeds run from SDR to XDR, and a later one counts as that.
    const LANES: [u32; 5] = [1, 4, 8, 12, 2];
    const MEGABITS: [u32; 9] =
        [2_000, 4_000, 8_000, 10_000, 14_000, 25_000, 50_000, 100_000, 200_000];
    let lanes = LANES.get(width.trailing_zeros() as usize).unwrap_or(&1);
    let generation = speed.checked_ilog2().unwrap_or(0) as usize;
    lanes * MEGABITS[generation.min(MEGABITS.len() - 1)] / 8
}
