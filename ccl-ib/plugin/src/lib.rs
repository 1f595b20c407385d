//! The verbs transport as a plugin. A program that links libibverbs cannot start without it, so
//! the packaged build keeps that dependency in this library and opens it on demand.

ccl_core::export_transport!(ccl_ib::IbTransport);
