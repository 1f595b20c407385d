//! What ccl asks of the driver, where results alone would not show it.

use std::sync::atomic::{AtomicBool, Ordering};

use ccl::gpu::{GpuBuffer, RawStream};
use ccl::raw::{Call, RawBuffers};

use super::machine::Machine;
use crate::driver::{self, Kind};
use crate::fixture::{Batch, Rank};
use crate::streams::hold;

#[test]
#[ignore = "needs the emulated GPU"]
fn allocated_memory_suits_nics_and_every_gpu_with_peer_access() {
    const IS_RDMA_CAPABLE: usize = 15;
    let machine = Machine::new(1).env("EMULATED_GPUS", "3").env("EMULATED_NO_ACCESS", "0-2");
    machine.run(&[], |rank| {
        let buffer = GpuBuffer::<u8>::zeroed(rank.comm.device(), 1).unwrap();
        let access = |gpu: u32| {
            let mut flags = 0_u64;
            cuda!(cuMemGetAccess(&raw mut flags, [1, gpu].as_ptr(), buffer.as_ptr()));
            flags
        };
        assert_eq!([0, 1, 2].map(access), [3, 3, 0]);
        let mut is_capable = 0_u32;
        cuda!(cuPointerGetAttribute(&raw mut is_capable, IS_RDMA_CAPABLE, buffer.as_ptr()));
        assert_eq!(is_capable, 1);

        // A call on this GPU takes the allocated memory of another, but not what it was not granted.
        driver::set_device(1);
        let cases = [rank.all_reduce(1, 256)];
        let [granted, private] =
            [Kind::Shareable, Kind::Expandable].map(|it| Batch::new(&cases, 0, it));
        granted.run(&rank);
        assert!(rank.enqueue(&private.groups()[0]).unwrap_err().problem().contains("cannot reach"));
    });
}

#[test]
#[ignore = "needs the emulated GPU"]
fn kernels_run_in_the_remote_sync_domain_unless_told_otherwise() {
    let domain = |rank: &Rank| {
        let mut domain = 0_i32;
        rank.check(&[rank.all_reduce(1, 256)], Kind::Plain);
        cuda!(emulatedSyncDomain(&raw mut domain));
        domain
    };
    Machine::new(1).run(&[], |rank| {
        let other = rank.with(|settings| {
            settings.transport_variables.insert("NCCL_MEM_SYNC_DOMAIN".into(), "0".into());
        });
        assert_eq!([domain(&rank), domain(&other)], [1, 0]);
    });
}

#[test]
#[ignore = "needs the emulated GPU"]
fn events_order_streams_after_the_first_switch_and_one_stream_needs_none() {
    Machine::new(2).env("EMULATED_GPUS", "1").run(&[], |rank| {
        // The waits for a value, and the records of an event.
        let launch = |streams: &[RawStream]| {
            let (mut counts, barrier) = ([0_u32; 2], [(Call::barrier(), RawBuffers::NONE)]);
            cuda!(emulatedTakeOrdering(counts.as_mut_ptr()));
            streams.iter().for_each(|it| unsafe { rank.comm.enqueue_raw(&barrier, *it) }.unwrap());
            cuda!(emulatedTakeOrdering(counts.as_mut_ptr()));
            counts
        };
        static RELEASED: AtomicBool = AtomicBool::new(false);
        let (first, second) = (rank.stream, driver::new_stream());
        hold(first, &RELEASED);
        assert_eq!(launch(&[first; 3]), [0, 0]);
        assert_eq!(launch(&[second, first, second, first]), [1, 4]);
        launch(&[first; 256]);
        assert_eq!(launch(&[first; 3]), [0, 0]);
        RELEASED.store(true, Ordering::Release);
        rank.finish().unwrap();
    });
}

#[test]
#[ignore = "needs the emulated GPU"]
fn memory_outlives_a_kernel_that_has_reported_its_end() {
    let machine = Machine::new(2).env("EMULATED_GPUS", "1").env("EMULATED_EXIT_DELAY_MS", "300");
    machine.run(&[], |parent| {
        let Rank { comm, stream, rank, .. } = parent.with(|_| {});
        let batch = Batch::new(&[parent.all_reduce(1, 256)], rank, Kind::Plain);
        unsafe { comm.enqueue_raw(&batch.groups()[0], stream) }.unwrap();
        comm.synchronize().unwrap();
        drop(comm);
        driver::synchronize(stream);
        batch.check();
    });
}
