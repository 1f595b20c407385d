/* The table through which ccl uses a transport in a shared library.
 *
 * A transport gives ordered, bounded, two-way message links from one rank of one communicator to
 * its peers. No function blocks: "not yet" is CCL_TRANSPORT_PENDING, and ccl asks again later,
 * with calls to `progress` in between. One thread at a time uses a transport, but several
 * transports may be open at once. A failure is final for its link. What a peer flushed before it
 * closed a link or died is delivered before that failure. No function may raise SIGPIPE.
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
/* The sends, and the receives, that a direct link must be able to have posted at once. ccl posts no
 * more. */
#define CCL_TRANSPORT_DIRECT_DEPTH 8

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

/* The message header, which identifies the call. A transport carries it unchanged. */
typedef struct ccl_transport_signature {
    uint64_t opaque[2];
} ccl_transport_signature;

/* The handshake that opens a connection. It names the link and proves knowledge of the job's secret
 * without revealing it. Accept each link only once, so that a ticket cannot be replayed. */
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
    uint32_t overhead_ns;  /* CPU time that a rank spends on each message. */
    uint32_t bytes_per_us; /* Bandwidth in one direction. */
    uint32_t max_message;  /* The largest payload, in bytes. */
    uint32_t best_message; /* The payload size with the best throughput, in bytes. */
    uint32_t stripes;      /* How many parallel links to one peer reach the full bandwidth. */
} ccl_transport_cost;

/* A received message. */
typedef struct ccl_transport_arrival {
    ccl_transport_signature signature;
    const void *data; /* At any alignment. */
    size_t len;       /* It may be 0. */
} ccl_transport_arrival;

/* Whether a transport sends zero-copy from ccl's memory, and for how long it reads it. */
enum {
    CCL_TRANSPORT_BORROW_NO = 0,           /* ccl copies the payload into the slot. */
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
    uint32_t unused;
    /* 1 if a NIC must read back from it before kernels are sure to see what the NIC wrote. Where
     * this lies beyond `size`, take it to equal `on_device`. */
    uint64_t needs_flush;
} ccl_transport_region;

/* What direct links to one peer can do. ccl fills in the least that is allowed. */
typedef struct ccl_transport_direct {
    uint32_t size;
    uint32_t max_message; /* In bytes, and at least CCL_TRANSPORT_MIN_MESSAGE. */
    /* 1 if this end's NICs for that peer may use the GPU memory that `register_memory` accepts. The
     * peer decides for its own end. */
    uint32_t on_device;
    /* 1 if each aligned eight bytes of a message appear at once, and are written only once. A
     * kernel may then poll for them, and need not wait for the receive to complete. */
    uint32_t writes_whole_words;
} ccl_transport_direct;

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

    /* Reserves space for the next message, and returns a slot for its payload, never NULL. Until
     * that message is sent, the slot stays writable and calling again returns the same one. */
    ccl_transport_status (*reserve)(void *self, size_t link, size_t len, void **slot,
                                    ccl_transport_error *);
    /* Sends the reserved message. `data` is the slot, or memory that `borrows` asked for. It is
     * never pending. */
    ccl_transport_status (*send)(void *self, size_t link, const ccl_transport_signature *,
                                 const void *data, size_t len, ccl_transport_error *);
    /* Returns the oldest message that has not been released; it stays readable until then. `target`
     * is NULL, or where ccl would copy it, the same in every call for one message. A payload of
     * exactly `target_len` bytes may be put there directly. */
    ccl_transport_status (*receive)(void *self, size_t link, void *target, size_t target_len,
                                    ccl_transport_arrival *, ccl_transport_error *);
    /* Frees the message that `receive` returned. It is never pending. */
    ccl_transport_status (*release)(void *self, size_t link, ccl_transport_error *);
    /* Done once everything sent will arrive with no more calls from this rank, even if it exits,
     * and no memory of ccl's is still borrowed. */
    ccl_transport_status (*flush)(void *self, size_t link, ccl_transport_error *);
    /* Accepts links, moves queued data and wakes peers. It follows every batch of other calls. */
    ccl_transport_status (*progress)(void *self, ccl_transport_error *);

    /* The rest may be NULL, or lie beyond `size`. */

    /* Whether these bytes should be sent zero-copy: a CCL_TRANSPORT_BORROW_ value. */
    int32_t (*borrows)(void *self, size_t link, const void *data, size_t len);
    /* Prepares for ccl to sleep, and gives a descriptor, the same each time. ccl then retries all
     * that it waits for, and sleeps only if nothing moved. The descriptor must become readable once
     * any of those retries could succeed or fail, or `progress` has work. Without a descriptor
     * (-1), ccl polls at intervals. */
    ccl_transport_status (*arm)(void *self, int32_t *descriptor, ccl_transport_error *);
    /* Stops using all borrowed memory, receive targets and posted memory, without waiting for
     * peers. Only `close` follows. A transport that keeps any of them beyond a call needs this. */
    void (*cancel)(void *self);
    /* Registers long-lived memory, or leaves `*registration` NULL to decline it. A transport that
     * accepts GPU memory borrows every payload in it that is not empty, fills every target in it
     * that has the payload's length, and reports that arrival only once the GPU can see it. */
    ccl_transport_status (*register_memory)(void *self, const ccl_transport_region *,
                                            void **registration, ccl_transport_error *);
    /* Needed with `register_memory`. It may be called on any thread, also after `close`. */
    void (*deregister_memory)(void *registration);

    /* Direct links have no slots of their own. The receiver posts registered memory ahead of time,
     * and each message goes from registered memory into the oldest posted receive. GPU
     * communicators use them wherever they can.
     *
     * A transport has none of the functions below, or all but perhaps `is_ready`. With them, its
     * `register_memory` accepts all host memory. What is posted lies in one region that was
     * registered before the link was opened, and is the transport's until it has completed, or
     * until `cancel` or `close`. */

    /* Returns 1 and describes direct links to the rank at `address`, or 0 if there are none. Both
     * ends must agree on which. It is asked for every peer, so it must be quick. */
    int32_t (*direct)(void *self, const uint8_t *address, size_t len, ccl_transport_direct *);
    /* Like `connect`, for a direct link. Only the functions below apply to it, and both ends open a
     * channel in the same way. */
    ccl_transport_status (*connect_direct)(void *self, uint32_t peer, uint8_t channel,
                                           const uint8_t *address, size_t len, size_t *link,
                                           ccl_transport_error *);
    /* Done once all CUDA calls that opening the link takes have been made. Those can block behind a
     * running kernel, so no kernel that needs the link is launched before. It must get done even if
     * the peer never connects its end. Without this function, a link is ready at once. */
    ccl_transport_status (*is_ready)(void *self, size_t link, ccl_transport_error *);
    /* Starts to send from 1 to `max_message` bytes. Pending means that nothing was posted, as when
     * the peer has not posted a receive. Once it is done, the send may still need the peer to post
     * one, so ccl goes on testing it, for a bounded time, before `close` or `exit`. */
    ccl_transport_status (*post_send)(void *self, size_t link, const void *data, size_t len,
                                      ccl_transport_error *);
    /* Offers room for one message. Pending means that nothing was posted. A longer message fails
     * the link, with CCL_TRANSPORT_MISMATCH if the transport can tell. Receives may still be posted
     * at `close`. */
    ccl_transport_status (*post_receive)(void *self, size_t link, void *data, size_t capacity,
                                         ccl_transport_error *);
    /* Done once the oldest posted send has completed, which ends it. Its memory is then free, and
     * the message arrives even if this process exits. It is called only while a send is posted. */
    ccl_transport_status (*test_send)(void *self, size_t link, ccl_transport_error *);
    /* Done, with the message's length, once the oldest posted receive has completed, which ends it.
     * In a region with `needs_flush`, the transport has flushed the bytes by then. It is called
     * only while a receive is posted. */
    ccl_transport_status (*test_receive)(void *self, size_t link, size_t *len,
                                         ccl_transport_error *);
} ccl_transport_table;

/* The one symbol that a plugin exports. `version` is the one that ccl asks for; a plugin that has
 * several tables can choose by it. The library is never unloaded. */
__attribute__((visibility("default"))) const ccl_transport_table *
ccl_transport_plugin(uint32_t version);

#ifdef __cplusplus
}
#endif

#endif
