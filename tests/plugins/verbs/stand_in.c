/* A stand-in for libibverbs, for what Soft-RoCE cannot do. It moves no data: it connects queue
 * pairs, and records what it is asked.
 *
 *   roce0, roce1   RoCE at 100 Gb/s, with ECE options of 7 and of 5.
 *   ib0, ib1       InfiniBand XDR, on two subnets that have FLIDs.
 *   ib2            InfiniBand XDR, on a third subnet that has none.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#undef ibv_query_port

enum { DEVICES = 5, FIRST_INFINIBAND = 2, MAX_CONTEXTS = 256 };

struct context {
    int index, events[2];
    struct verbs_context verbs;
};

struct pair {
    struct ibv_qp pair;
    struct ibv_ece ece;
};

static struct ibv_device devices[DEVICES];
static struct context *contexts[MAX_CONTEXTS];
static int opened, timeouts;
static char record[1 << 16];

#define RECORD(...) snprintf(record + strlen(record), sizeof record - strlen(record), __VA_ARGS__)
#define NEW(type) ((type *)calloc(1, sizeof(type)))

static struct context *of(struct ibv_context *context) {
    return (void *)((char *)context - offsetof(struct context, verbs.context));
}

const char *stand_in_record(void) { return record; }

/* Makes the next `count` transitions to "ready to receive" time out. */
void stand_in_time_out(int count) { timeouts = count; }

/* Gives an event to every open context of a device. */
void stand_in_raise(int device, int type) {
    struct ibv_async_event event = {.element.port_num = 1, .event_type = type};
    for (int i = 0; i < opened; i++)
        if (contexts[i]->index == device && write(contexts[i]->events[1], &event, sizeof event) < 0)
            abort();
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    return read(context->async_fd, event, sizeof *event) > 0 ? 0 : -1;
}

void ibv_ack_async_event(struct ibv_async_event *event) { RECORD("ack %d\n", event->event_type); }

struct ibv_device **ibv_get_device_list(int *count) {
    static struct ibv_device *list[DEVICES + 1];
    static const char *names[] = {"roce0", "roce1", "ib0", "ib1", "ib2"};
    for (int i = 0; i < DEVICES; i++) strcpy((list[i] = &devices[i])->name, names[i]);
    *count = DEVICES;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) {}
const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }

static int query_port(struct ibv_context *context, uint8_t number, struct ibv_port_attr *port,
                      size_t len) {
    int index = of(context)->index, is_infiniband = index >= FIRST_INFINIBAND;
    memset(port, 0, len);
    port->state = IBV_PORT_ACTIVE, port->active_mtu = IBV_MTU_4096, port->gid_tbl_len = 2;
    port->lid = 10 + index, port->active_width = 2, port->active_speed = is_infiniband ? 128 : 32;
    /* active_speed_ex, which older headers lack. */
    if (is_infiniband && len >= 56) ((uint32_t *)port)[13] = 256;
    return 0;
}

static int post_receive(struct ibv_qp *pair, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
    return 0;
}

static int post_send(struct ibv_qp *pair, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    if (pair->state != IBV_QPS_RTS) abort();
    return 0;
}

static int poll_queue(struct ibv_cq *queue, int room, struct ibv_wc *completions) { return 0; }
static int notify(struct ibv_cq *queue, int solicited) { return 0; }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct context *self = NEW(struct context);
    if (opened == MAX_CONTEXTS || pipe2(self->events, O_CLOEXEC)) abort();
    self->index = device - devices;
    self->verbs.sz = sizeof self->verbs, self->verbs.query_port = query_port;
    self->verbs.context = (struct ibv_context){
        .device = device, .async_fd = self->events[0], .abi_compat = __VERBS_ABI_IS_EXTENDED,
        .ops = {.post_recv = post_receive, .post_send = post_send, .poll_cq = poll_queue,
                .req_notify_cq = notify}};
    contexts[opened++] = self;
    return &self->verbs.context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *device) {
    *device = (struct ibv_device_attr){.vendor_id = 0x2c9, .max_cqe = 1 << 20, .phys_port_cnt = 1};
    return 0;
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *table, size_t room,
                             uint32_t flags, size_t size) {
    uint8_t index = of(context)->index;
    table[0] = (struct ibv_gid_entry){
        {{[10] = 0xff, 0xff, 192, 0, 2, 1 + index}}, 0, 1, IBV_GID_TYPE_ROCE_V2};
    if (index < FIRST_INFINIBAND) return 1;
    table[0] = (struct ibv_gid_entry){{{0xfe, 0x80, [7] = index, [15] = 1}}, 0, 1, IBV_GID_TYPE_IB};
    table[1] = (struct ibv_gid_entry){
        {{0xfe, 0xc0, [4] = 0xc0, index, 0, index, [15] = 1}}, 1, 1, IBV_GID_TYPE_IB};
    return index == DEVICES - 1 ? 1 : 2;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *domain = NEW(struct ibv_pd);
    domain->context = context;
    return domain;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    struct ibv_comp_channel *channel = NEW(struct ibv_comp_channel);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC)) abort();
    channel->fd = ends[0];
    return channel;
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *user,
                             struct ibv_comp_channel *channel, int vector) {
    return NEW(struct ibv_cq);
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **queue, void **user) {
    return -1;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *data, size_t len, uint64_t address,
                                unsigned access) {
    RECORD("register %s\n", access & IBV_ACCESS_RELAXED_ORDERING ? "relaxed" : "strict");
    return NEW(struct ibv_mr);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted) {
    static uint32_t made;
    struct pair *self = NEW(struct pair);
    int index = of(domain->context)->index;
    self->pair.context = domain->context, self->pair.qp_num = ++made;
    if (index < FIRST_INFINIBAND) self->ece = (struct ibv_ece){0x15b3, index ? 5 : 7};
    return &self->pair;
}

int ibv_query_ece(struct ibv_qp *pair, struct ibv_ece *ece) {
    *ece = ((struct pair *)pair)->ece;
    return ece->vendor_id ? 0 : EOPNOTSUPP;
}

/* A NIC may accept less than both ends offer, so only its peer's answer says what is agreed. */
int ibv_set_ece(struct ibv_qp *pair, struct ibv_ece *ece) {
    if (pair->state != IBV_QPS_INIT) abort();
    ((struct pair *)pair)->ece.options &= ece->options & (of(pair->context)->index ? 1 : 7);
    return 0;
}

int ibv_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *to, int mask) {
    struct ibv_ah_attr *path = &to->ah_attr;
    if (to->qp_state == IBV_QPS_RTR) {
        if (timeouts > 0) return timeouts--, RECORD("timed out\n"), ETIMEDOUT;
        RECORD("connect %s lid=%#x global=%d gid=%d sl=%d tc=%d ece=%u\n",
               pair->context->device->name, path->dlid, path->is_global, path->grh.sgid_index,
               path->sl, path->grh.traffic_class, ((struct pair *)pair)->ece.options);
    }
    if (to->qp_state == IBV_QPS_RTS) RECORD("timeout=%d retries=%d\n", to->timeout, to->retry_cnt);
    pair->state = to->qp_state;
    return 0;
}

/* Nothing is freed, as each test has a process of its own. */
int ibv_close_device(struct ibv_context *context) { return 0; }
int ibv_dealloc_pd(struct ibv_pd *domain) { return 0; }
int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) { return 0; }
int ibv_destroy_cq(struct ibv_cq *queue) { return 0; }
int ibv_destroy_qp(struct ibv_qp *pair) { return 0; }
int ibv_dereg_mr(struct ibv_mr *region) { return 0; }
