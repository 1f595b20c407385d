/* Adds direct links, in host memory, to the plugin of unix_socket.c.
 *
 *     cc -shared -fPIC -O2 -I FOLDER_OF_THE_HEADER direct_links.c -o c-direct.so
 *     CCL_PLUGINS=./c-direct.so ccl check-transport c-direct
 *
 * Each posted receive sends the peer a credit, and a send needs one. So a message always finds its
 * receive. A transport for RDMA would send the receive's address and key, and have the NIC write
 * there. This one copies through an ordinary link.
 */
#define ccl_transport_plugin plain_plugin
#include "unix_socket.c"
#undef ccl_transport_plugin

enum { DEPTH = CCL_TRANSPORT_DIRECT_DEPTH };

struct posted {
    void *data;
    size_t len; /* A receive's capacity, until its message has arrived. */
};

/* The counts run from the opening of the link, and index the rings modulo DEPTH. */
struct direct_link {
    struct direct_link *next;
    size_t link;
    struct posted sends[DEPTH], receives[DEPTH];
    uint64_t sends_allowed, sends_posted, sends_copied, sends_flushed, sends_ended;
    uint64_t receives_posted, receives_announced, receives_filled, receives_ended;
    bool cannot_send, cannot_receive, has_overflowed;
};

/* Allocated in place of a `struct transport`, with which it begins. */
struct direct_transport {
    struct transport plain;
    struct direct_link *links;
};

static ccl_transport_status open_direct(const ccl_transport_setup *setup, void **state,
                                        ccl_transport_error *error) {
    ccl_transport_status status = open_transport(setup, state, error);
    if (status != CCL_TRANSPORT_DONE) return status;
    struct direct_transport *self = realloc(*state, sizeof *self);
    if (!self) return close_transport(*state), refused(error);
    self->links = NULL;
    *state = self;
    return CCL_TRANSPORT_DONE;
}

static void close_direct(void *state) {
    struct direct_transport *self = state;
    for (struct direct_link *direct; (direct = self->links); free(direct))
        self->links = direct->next;
    close_transport(self);
}

/* Host memory needs no preparation, so any pointer will do as its registration. */
static ccl_transport_status register_memory(void *state, const ccl_transport_region *region,
                                            void **registration, ccl_transport_error *error) {
    if (!region->on_device) *registration = region->data;
    return CCL_TRANSPORT_DONE;
}

static void deregister_memory(void *registration) {}

static int32_t describe(void *state, const uint8_t *address, size_t len,
                        ccl_transport_direct *direct) {
    direct->max_message = MAX_MESSAGE;
    return reach(state, address, len, &(ccl_transport_cost){0});
}

static ccl_transport_status connect_direct(void *state, uint32_t peer, uint8_t channel,
                                           const uint8_t *address, size_t len, size_t *id,
                                           ccl_transport_error *error) {
    struct direct_transport *self = state;
    struct direct_link *direct = calloc(1, sizeof *direct);
    if (!direct) return refused(error);
    ccl_transport_status status =
        connect_link(self, peer, channel, address, len, &direct->link, error);
    if (status != CCL_TRANSPORT_DONE) return free(direct), status;
    direct->next = self->links, self->links = direct;
    *id = (size_t)direct;
    return CCL_TRANSPORT_DONE;
}

/* Each signature counts the receives posted so far. A packet with no payload says only that. */
static void push(void *state, struct direct_link *direct) {
    ccl_transport_error unused;
    while (!direct->cannot_send) {
        void *slot;
        ccl_transport_status status = reserve(state, direct->link, MAX_MESSAGE, &slot, &unused);
        direct->cannot_send = status < 0;
        if (status != CCL_TRANSPORT_DONE) return;
        direct->sends_flushed = direct->sends_copied;
        struct posted send = {slot, 0};
        if (direct->sends_copied < direct->sends_posted)
            send = direct->sends[direct->sends_copied++ % DEPTH];
        else if (direct->receives_announced == direct->receives_posted)
            return;
        memmove(slot, send.data, send.len);
        direct->receives_announced = direct->receives_posted;
        ccl_transport_signature signature = {{direct->receives_announced}};
        status = send_message(state, direct->link, &signature, slot, send.len, &unused);
        direct->cannot_send = status < 0;
    }
}

static void pull(void *state, struct direct_link *direct) {
    ccl_transport_error unused;
    while (!direct->cannot_receive) {
        ccl_transport_arrival arrival;
        ccl_transport_status status = receive(state, direct->link, NULL, 0, &arrival, &unused);
        direct->cannot_receive = status < 0;
        if (status != CCL_TRANSPORT_DONE) return;
        direct->sends_allowed = arrival.signature.opaque[0];
        if (arrival.len) {
            struct posted *room = &direct->receives[direct->receives_filled % DEPTH];
            if (direct->receives_filled == direct->receives_posted || arrival.len > room->len) {
                direct->has_overflowed = direct->cannot_receive = true;
                return;
            }
            memcpy(room->data, arrival.data, room->len = arrival.len);
            direct->receives_filled++;
        }
        release(state, direct->link, &unused);
    }
}

static ccl_transport_status failed(const struct direct_link *direct, ccl_transport_error *error) {
    ccl_transport_status status = lost((struct link *)direct->link, error);
    if (!direct->has_overflowed) return status;
    snprintf(error->problem, sizeof error->problem, "rank %d overflowed a receive", error->peer);
    return CCL_TRANSPORT_MISMATCH;
}

/* This visits every link. With thousands of them, keep a list of the busy ones. */
static ccl_transport_status progress_direct(void *state, ccl_transport_error *error) {
    struct direct_transport *self = state;
    for (struct direct_link *direct = self->links; direct; direct = direct->next)
        pull(self, direct), push(self, direct);
    return progress(self, error);
}

static ccl_transport_status post_send(void *state, size_t id, const void *data, size_t len,
                                      ccl_transport_error *error) {
    struct direct_link *direct = (struct direct_link *)id;
    if (direct->cannot_send || direct->cannot_receive) return failed(direct, error);
    if (direct->sends_posted >= direct->sends_allowed) return CCL_TRANSPORT_PENDING;
    direct->sends[direct->sends_posted++ % DEPTH] = (struct posted){(void *)data, len};
    push(state, direct);
    return CCL_TRANSPORT_DONE;
}

static ccl_transport_status post_receive(void *state, size_t id, void *data, size_t capacity,
                                         ccl_transport_error *error) {
    struct direct_link *direct = (struct direct_link *)id;
    direct->receives[direct->receives_posted++ % DEPTH] = (struct posted){data, capacity};
    return CCL_TRANSPORT_DONE;
}

static ccl_transport_status test_send(void *state, size_t id, ccl_transport_error *error) {
    struct direct_link *direct = (struct direct_link *)id;
    if (direct->sends_ended == direct->sends_flushed)
        return direct->cannot_send ? failed(direct, error) : CCL_TRANSPORT_PENDING;
    direct->sends_ended++;
    return CCL_TRANSPORT_DONE;
}

static ccl_transport_status test_receive(void *state, size_t id, size_t *len,
                                         ccl_transport_error *error) {
    struct direct_link *direct = (struct direct_link *)id;
    if (direct->receives_ended == direct->receives_filled)
        return direct->cannot_receive ? failed(direct, error) : CCL_TRANSPORT_PENDING;
    *len = direct->receives[direct->receives_ended++ % DEPTH].len;
    return CCL_TRANSPORT_DONE;
}

/* Posted memory is used only during calls, so there is nothing for `cancel` to stop. */
const ccl_transport_table *ccl_transport_plugin(uint32_t version) {
    static const ccl_transport_table table = {
        .size = sizeof table,
        .version = CCL_TRANSPORT_VERSION,
        .name = "c-direct",
        .open = open_direct,
        .close = close_direct,
        .address = write_address,
        .reach = reach,
        .connect = connect_link,
        .reserve = reserve,
        .send = send_message,
        .receive = receive,
        .release = release,
        .flush = flush,
        .progress = progress_direct,
        .arm = arm,
        .register_memory = register_memory,
        .deregister_memory = deregister_memory,
        .direct = describe,
        .connect_direct = connect_direct,
        .post_send = post_send,
        .post_receive = post_receive,
        .test_send = test_send,
        .test_receive = test_receive,
    };
    return &table;
}
