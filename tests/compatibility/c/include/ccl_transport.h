/* The table through which ccl uses a transport in a shared library.
 *
 * A transport gives ordered, bounded, two-way message links from one rank of one communicator to
 * its peers. No function blocks: "not yet" is CCL_TRANSPORT_PENDING, and ccl asks again later,
 * with calls to `progress` in between. One thread at a time uses a transport, but several
 * transports may be open at once. A failure is final for its link. What a peer flushed before it
 * closed a link or died is delivered before that failure.
 *
 * Within a version, structs that begin with a size only ever grow at their end.
 *
 * SPDX-License-Identifier: MIT OR Apache-2.0
 */
#ifndef CCL_TRANSPORT_H
#define CCL_TRANSPORT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CCL_TRANSPORT_VERSION 1

/* Messages that each direction of a link must accept before the peer has released any, once both
 * ends have connected. */
#define CCL_TRANSPORT_MIN_DEPTH 2
/* The least `max_message` that a transport may report. */
#define CCL_TRANSPORT_MIN_MESSAGE 4096
#define CCL_TRANSPORT_MAX_ADDRESS 4096

typedef int32_t ccl_transport_status;
enum {
    CCL_TRANSPORT_DONE = 0,
    CCL_TRANSPORT_PENDING = 1,
    /* From `open`: the hardware or service is not there. */
    CCL_TRANSPORT_UNAVAILABLE = -1,
    CCL_TRANSPORT_BAD_SETTING = -2,
    CCL_TRANSPORT_SYSTEM_ERROR = -3,
    CCL_TRANSPORT_PEER_LOST = -4,
    CCL_TRANSPORT_PROTOCOL_ERROR = -5,
    CCL_TRANSPORT_BAD_ARGUMENT = -6,
    CCL_TRANSPORT_MISMATCH = -7,
    CCL_TRANSPORT_DEVICE_ERROR = -8,
    CCL_TRANSPORT_TIMEOUT = -9,
    CCL_TRANSPORT_ABORTED = -10
};

/* Filled in by a function that returns a negative status. */
typedef struct ccl_transport_error {
    int32_t peer;       /* The rank at fault. It starts as -1, for none. */
    char problem[1532]; /* What happened: a lower-case clause in UTF-8 that names the peer. */
    char remedy[512];   /* What to change: an imperative. */
} ccl_transport_error;

/* Which call a message belongs to. A transport carries it unchanged. */
typedef struct ccl_transport_signature {
    uint64_t opaque[2];
} ccl_transport_signature;

/* The first bytes on a new connection. They name the link and prove the job's secret without
 * revealing it. Accept each link once, so that a recorded ticket is of no use. */
typedef struct ccl_transport_ticket {
    uint32_t opaque[6];
} ccl_transport_ticket;

/* What a transport is opened with. It stays valid until `close` returns. */
typedef struct ccl_transport_setup {
    uint32_t size;
    uint32_t rank;
    uint32_t ranks;
    uint8_t host[16];   /* Equal for ranks on one host. */
    uint8_t secret[16]; /* Known to the ranks of this communicator alone. */
    /* The numeric IP addresses on which to listen, best first, then NULL. */
    const char *const *listen;
    /* The CCL_ and NCCL_ settings in force, as "NAME=value", then NULL. */
    const char *const *settings;
    /* Makes the ticket for this rank's link number `channel` to `peer`. */
    void (*ticket)(const struct ccl_transport_setup *, uint32_t peer, uint8_t channel,
                   ccl_transport_ticket *);
    /* Returns 1 and names the link if the ticket was made for this rank, else 0. */
    int32_t (*admit)(const struct ccl_transport_setup *, const ccl_transport_ticket *,
                     uint32_t *peer, uint8_t *channel);
    /* Writes a line to the application's log. Levels run from 1 (error) to 5 (trace). */
    void (*log)(int32_t level, const char *line);
} ccl_transport_setup;

enum { CCL_TRANSPORT_HOST_MEMORY = 0, CCL_TRANSPORT_NETWORK = 1 };

/* What a link costs. ccl fills in typical figures for a network; overwrite those that you know. */
typedef struct ccl_transport_cost {
    uint32_t size;
    uint32_t medium;       /* CCL_TRANSPORT_HOST_MEMORY or CCL_TRANSPORT_NETWORK. */
    uint32_t latency_ns;   /* From sending an empty message until the peer has it. */
    uint32_t overhead_ns;  /* For which each message keeps a rank busy. */
    uint32_t bytes_per_us; /* Bandwidth in one direction. */
    uint32_t max_message;  /* The largest payload, in bytes. */
    uint32_t best_message; /* The payload that streams best, in bytes. */
    uint32_t stripes;      /* How many links to one peer it takes to reach the bandwidth. */
} ccl_transport_cost;

typedef struct ccl_transport_arrival {
    ccl_transport_signature signature;
    const void *data; /* At any alignment. */
    size_t len;       /* It may be 0. */
} ccl_transport_arrival;

enum {
    CCL_TRANSPORT_BORROW_NO = 0,           /* Fill the slot. */
    CCL_TRANSPORT_BORROW_BRIEFLY = 1,      /* The memory is read only during `send`. */
    CCL_TRANSPORT_BORROW_UNTIL_FLUSHED = 2 /* It is read until `flush` is done. */
};

typedef struct ccl_transport_region {
    uint32_t size;
    uint32_t on_device; /* 1 for GPU memory, which the CPU cannot touch. */
    void *data;
    size_t len;
    uint64_t dma_buf_offset; /* Of `data` within `dma_buf`. */
    int32_t dma_buf;         /* A descriptor that is open during the call, or -1. */
} ccl_transport_region;

typedef struct ccl_transport_table {
    uint32_t size;    /* sizeof(ccl_transport_table) */
    uint32_t version; /* CCL_TRANSPORT_VERSION */
    /* For CCL_TRANSPORT: lower-case letters, digits, '-' and '_'. */
    const char *name;

    ccl_transport_status (*open)(const ccl_transport_setup *, void **self, ccl_transport_error *);
    /* Closes all links, without waiting for peers. */
    void (*close)(void *self);

    /* Writes what peers need in order to reach this rank, and returns its length, which is at most
     * CCL_TRANSPORT_MAX_ADDRESS. */
    size_t (*address)(void *self, uint8_t *address);
    /* Returns 1 and the cost if there can be a link to the rank at `address`, else 0. Both ends
     * must agree on which. It is asked for every peer, so it must be quick. */
    int32_t (*reach)(void *self, const uint8_t *address, size_t len, ccl_transport_cost *);
    /* Starts to open link number `channel` to `peer`, and gives it any number. Each end calls this
     * once, the first time that it needs the link, so the other may come much earlier, much later
     * or never. It is never pending. */
    ccl_transport_status (*connect)(void *self, uint32_t peer, uint8_t channel,
                                    const uint8_t *address, size_t len, size_t *link,
                                    ccl_transport_error *);

    /* Secures room for the next message, and lends a slot for its payload, never NULL. Until that
     * message is sent, the slot stays writable and asking again gives the same one. */
    ccl_transport_status (*reserve)(void *self, size_t link, size_t len, void **slot,
                                    ccl_transport_error *);
    /* Sends the reserved message. `data` is the slot, or memory that `borrows` asked for. It is
     * never pending. */
    ccl_transport_status (*send)(void *self, size_t link, const ccl_transport_signature *,
                                 const void *data, size_t len, ccl_transport_error *);
    /* Lends the oldest message that has not been released; it stays readable until then. `target`
     * is NULL, or where ccl would copy it, the same in every call for one message. A payload of
     * exactly `target_len` bytes may be put there directly. */
    ccl_transport_status (*receive)(void *self, size_t link, void *target, size_t target_len,
                                    ccl_transport_arrival *, ccl_transport_error *);
    /* Takes back the message that `receive` lent. It is never pending. */
    ccl_transport_status (*release)(void *self, size_t link, ccl_transport_error *);
    /* Done once everything sent will arrive with no more calls from this rank, even if it exits,
     * and no memory of ccl's is still borrowed. */
    ccl_transport_status (*flush)(void *self, size_t link, ccl_transport_error *);
    /* Accepts links, moves queued data and wakes peers. It follows every run of other calls. */
    ccl_transport_status (*progress)(void *self, ccl_transport_error *);

    /* The rest may be NULL, or lie beyond `size`. */

    /* Whether these bytes are better sent from where they are: a CCL_TRANSPORT_BORROW_ value. */
    int32_t (*borrows)(void *self, size_t link, const void *data, size_t len);
    /* Prepares for ccl to sleep, and gives a descriptor, the same each time. ccl then retries all
     * that it waits for, and sleeps only if nothing moved. The descriptor must become readable once
     * any of those retries could succeed or fail, or `progress` has work. Without a descriptor
     * (-1), ccl polls at intervals. */
    ccl_transport_status (*arm)(void *self, int32_t *descriptor, ccl_transport_error *);
    /* Gives up all borrowed memory and receive targets at once, with no help from peers. Only
     * `close` follows. A transport that keeps either beyond a call needs this. */
    void (*cancel)(void *self);
    /* Prepares long-lived memory, or leaves `*registration` NULL to decline it. A transport that
     * accepts GPU memory borrows every payload in it that is not empty, fills every target in it
     * that has the payload's length, and reports that arrival only once the GPU can see it. */
    ccl_transport_status (*register_memory)(void *self, const ccl_transport_region *,
                                            void **registration, ccl_transport_error *);
    /* Needed with `register_memory`. It may be called on any thread, also after `close`. */
    void (*deregister_memory)(void *registration);
} ccl_transport_table;

/* The one symbol that a plugin exports. `version` is the one that ccl speaks; a plugin that has
 * several tables can choose by it. The library is never unloaded. */
__attribute__((visibility("default"))) const ccl_transport_table *
ccl_transport_plugin(uint32_t version);

#ifdef __cplusplus
}
#endif

#endif
