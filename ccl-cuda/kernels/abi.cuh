// What the host and the kernels share. src/kernel/abi declares the same, with documentation.
// A test there compares every field and constant.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 WARP = 32;
constexpr u32 MAX_THREADS = 512;
constexpr u32 MAX_BLOCKS = 64;
constexpr u32 SIMPLE_TEAMS = 2;
constexpr u32 FUSED_RANKS = 72;
constexpr u32 LL_WIDTH = 8;
constexpr u32 INLINE_ENDS_BYTES = 64;
constexpr u32 GROUP_CALLS = 64;
constexpr u32 GROUP_PROGRAM_BYTES = 3584;
constexpr u32 ROW_BYTES = 512;
constexpr u32 LL_ROW_BYTES = 256;
constexpr u32 PART_ALIGN = 128;
constexpr u8 EVERY_RANK = 255;
constexpr u8 NO_RANK = 254;
constexpr u32 MAX_SOURCES = 255;
constexpr u32 HEADER_BYTES = 128;
constexpr u32 CREDIT_BYTES = 64;
constexpr u32 HANDSHAKE_BYTES = 128;
constexpr u32 BARRIER_BYTES = 288;
constexpr u32 CHUNK_ALIGN = 64;
constexpr u32 INLINE_PROGRAM_BYTES = 1792;
constexpr u32 SHORT_PROGRAM_BYTES = 416;
constexpr u32 LL_PROGRAM_BYTES = 640;
constexpr u32 LL_CHUNK_BYTES = 4096;
constexpr u32 LL_QUEUES = 16;
constexpr u32 BULK_DEPTH = 2;
constexpr u32 UPLOAD_BYTES = 4032;
constexpr u32 BUFFER_REF_BYTES = 16;
constexpr u32 CURSOR_BYTES = 32;
constexpr u32 MAX_DEPTH = 4;
constexpr u32 QUEUE_ENDS = 1 << 17;
constexpr u32 QUEUES_OFFSET = 1 << 20;
constexpr u32 TALLIES = 8192;
constexpr u32 TALLIES_OFFSET = 1 << 17;
constexpr u32 TRACE_RECORDS = 16384;
constexpr u32 TRACE_OFFSET = 1 << 18;
constexpr u32 DOORBELL_GROUP = 64;
constexpr u32 REQUEST_LENGTH_BITS = 21;
constexpr u32 REQUEST_ADDRESS_BITS = 22;
constexpr u32 ONE_SIDED_CALLS = 8;
constexpr u32 SIGNAL_SHIFT = 8;
constexpr u32 RELAY_DEPTH = 8;
constexpr u32 RELAY_PIECE_BYTES = 256 << 10;
constexpr u32 RELAY_SLOT_BYTES = RELAY_PIECE_BYTES + 128;

struct Signature {
  u32 sequence;
  u32 shape;
  u64 count;
};

enum Fault : u32 { NO_FAULT, STOPPED, MISMATCH, PEER_EXITED, PEER_FAILED, TIMED_OUT, PEER_COPIES };
enum OneSidedShape : u8 { DIRECT_WAIT = 0x0f, RELAYED_WAIT = 0x1f, RELAYED_PUT = 0x2f };

// Two bits for each rank follow, which are set once that rank has left.
struct Status {
  u32 stop;
  u32 hold;
  u32 timeout_ticks;
  u32 fault;
  Signature mine;
  Signature theirs;
  u64 run;
  u64 ended;
  u64 succeeded;
  u64 waiting_blocks;
  u64 peer;
  Signature* replay_waits;
  u64* ready_flags;
};

struct LocalPeer {
  char* outgoing;
  char* incoming;
  u32* failed_peer;
  u64 rank;
};

struct alignas(8) QueueCounters {
  u32 slots;
  u32 messages;
};

struct QueueState {
  QueueCounters counters;
  u64 clean;
  u32 arrivals[MAX_DEPTH];
  u32 relayed;
  u32 closed;
};

struct QueueControl {
  u64 requests[MAX_DEPTH];
  u64 unused[4];
  u64 progress;
  u64 padding[7];
};

struct alignas(8) Sequence {
  u32 calls;
  u32 handshakes;
};

struct Tally {
  u64 launches;
  u64 nanoseconds;
};

enum RecordKind : u32 { COLLECTIVES, MESSAGES, PRELUDE, WAIT };

struct TraceRecord {
  u64 start;
  u64 end;
  Signature signature;
  RecordKind kind;
  u32 subject;
};

struct ReadClock {
  u64* target;
};

// The local peers follow.
struct State {
  u32 failed;
  u32 blocks_ended;
  Status* status;

  u32* doorbells;
  u32* failed_peer;
  char* ll;
  u32 ll_bytes;
  u32 rank;
  u64 local_peers;
  u64 ended_before;
  u64 run;
  u64* waits;
  u32 is_traced;
  u32 traced;
  Sequence sequence[MAX_BLOCKS];
  u64 timed_until;
  u64 waited_until;
  u32 epoch[MAX_BLOCKS * SIMPLE_TEAMS];
  u64 started;
  u32 direct_reads;
  u32 direct_writes;
  u32 direct_receives;
  u32 barrier_blocks;
  u32 barrier_passed;
  u32 put_blocks;
};

struct Completion {
  State* state;
  Status* status;
  u64 number;
  u64 previous;
  u32 last_block;
  u32 tally;
};

enum Op : u8 { SUM, PROD, MAX, MIN, AVG, PREMULSUM };
enum Type : u8 { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8E4M3, F8E5M2, I16, U16 };

struct Arithmetic {
  u64 scalar;
  u32 ranks;
  Type data_type;
  Op op;
  bool scalar_is_address;
  u8 unused;
};

struct Collective {
  Completion completion;
  u64 count;
  u32 shape;
  u16 local_peers;
  bool has_sent_handshake;
  u8 unused;
};

template <u32 INLINE_BYTES>
struct Program {
  const char* uploaded;
  u64 length;
  alignas(8) char bytes[INLINE_BYTES];
};

struct Domain {
  char* ll;
  char* staging;
  char* epochs;
  u64 rank_stride;
  u32 ll_slot_bytes;
  u32 slot_bytes;
  u32 rank;
  u16 ranks;
  u16 max_blocks;
};

enum Pattern : u8 { EXCHANGE, REPLICATE, ONE_SHOT, TWO_SHOTS };

struct Routing {
  Pattern pattern;
  u8 sends_to;
  u8 receives_from;
  u8 contributor;
  u8 receiver;
  u8 divided_sides;
};

struct Work {
  char* input;
  char* output;
  u64 longest;
  u64 end;
  Arithmetic arithmetic;
  Routing routing;
  u16 unused;
};

struct Chunking {
  u32 chunks;
  u32 chunk_bytes;
  u8 blocks;
  u8 teams;
  Pattern pattern;
  bool is_ll;
  u16 ll_shares;
  u16 ll_share_ranks;
};

struct Fused {
  Collective call;
  Domain domain;
  Work work;
  Chunking chunking;
  Program<INLINE_ENDS_BYTES> ends;
};

struct Span {
  char* data;
  u64 bytes;
};

struct Ll {
  Fused fused;
  Span send[LL_WIDTH];
  Span receive[LL_WIDTH];
};

enum Access : u8 { PRIVATE, READABLE, WRITABLE };

struct Offer {
  char* source;
  char* target;
};

struct Offers {
  Offer to[FUSED_RANKS];
  Access access;
  u8 unused[7];
};

struct Simple {
  Fused fused;
  Chunking direct;
  Offers offers;
};

struct GroupCall {
  char* input;
  char* output;
  u64 scalar;
  u32 count;
  u32 shape;
  u32 first_chunk;
  Routing together;
  Routing alone;
  u16 alone_rows;
  u8 alone_blocks;
  u8 alone_teams;
  Type data_type;
  Op op;
  bool scalar_is_address;
  u8 element_bytes;
};

struct Group {
  Collective call;
  Domain domain;
  Chunking chunking;
  u64 digest;
  Program<GROUP_PROGRAM_BYTES> calls;
};

struct AwaitPeers {
  Collective call;
  u64 digest;
  Offers offers;
};

enum LinkFlag : u8 { SENDER = 1, PROXIED = 2, POLLED = 4, ON_DEMAND = 8, EXACT = 16, RINGS = 32 };

struct alignas(8) Link {
  char* ring;
  char* credits;
  u32 counters;
  u32 peer;
  u16 slot_units;
  u16 messages;
  u16 span;
  u8 depth;
  u8 flags;
};

enum Location : u8 { INPUT, OUTPUT, SCRATCH, LINK };
enum Form : u8 { RAW, PARTIAL, FINAL };

struct alignas(8) Operand {
  u32 index;
  Location location;
  Form form;
  u16 message;
};

struct alignas(16) Step {
  u32 operands;
  u32 block;
  u16 sources;
  u16 destinations;
  Form result;
  Location side;
  bool copies;
  u8 unused;
};

struct alignas(8) Transfer {
  u32 block;
  u16 link;
  Location side;
  u8 unused;
};

struct alignas(16) Stage {
  u32 first_step;
  u16 span;
  u16 transfers;
  u32 first_transfer;
  u16 unused;
  u8 steps;
  u8 tile_shift;
};

struct alignas(16) Lane {
  u32 first_stage;
  u32 stages;
  u32 first_link;
  u16 links;
  u8 stripe;
  bool ends_with_send;
};

struct Interpreted {
  Collective call;
  Arithmetic arithmetic;
  char* buffers[2];
  char* scratch;
  u64 block_bytes;
  u64 end;
  u64 rounds;
  u32 ends[2];
  u32 whole_sides;
  u32 transfers_at;
  u32 lane_scratch_bytes;
  u32 chunk_bytes;
  u32 piece_bytes;
  u32 prefetch_bytes;
  u32 blocks;
  u32 teams;
  u32 stripes;
  u32 passes;
  u32 team_bounds;

  u32 most_links;
  u32 widest_step;
  u32 refs_at;
  u32 unused;
  u32 stages_at;
  u32 steps_at;
  u32 operands_at;
  u32 links_at;
  u32 pair_element_bytes;
  Program<INLINE_PROGRAM_BYTES> program;
};

struct alignas(8) LlOperand {
  u32 offset;
  Location location;
  Form form;
  u8 owner;
  u8 peer;
};

struct LlStep {
  u32 bytes;
  u16 operands;
  u8 sources;
  u8 destinations;
  Form result;
  bool copies;
  u16 unused;
};

struct LlSchedule {
  Collective call;
  Domain domain;
  Arithmetic arithmetic;
  char* buffers[2];
  u32 input_bytes;
  u16 lanes;
  u16 operands;
  u32 steps_at;
  u32 operands_at;
  Program<LL_PROGRAM_BYTES> program;
};

struct Message {
  char* data;
  char* other;
  u64 bytes;
  u32 shape;
  u32 chunk_bytes;
  u64 count;
  u64 is_ll;
};

enum Direction : u16 { SENDS, RECEIVES, TO_SELF };

struct Route {
  Link link;
  u32 bulk_bytes;
  u32 first_message;
  u32 messages;
  u32 first_team;
  u32 teams;
  u8 queues;
  u8 queue;
  Direction direction;
};

template <u32 INLINE_BYTES>
struct MessagesUpTo {
  Completion completion;
  u32 routes;
  u32 team_threads;
  Program<INLINE_BYTES> program;
};

using Messages = MessagesUpTo<INLINE_PROGRAM_BYTES>;
using FewMessages = MessagesUpTo<SHORT_PROGRAM_BYTES>;

struct Put {
  char* target;
  const char* source;
  u64 bytes;
};

struct Counter {
  u32* arrived;
  u32* own;
  u32 count;
  u32 peer;
  u32 index;
  u32 unused;
};

struct OneSided {
  Completion completion;
  u32 puts;
  u16 signals;
  u16 waits;
  Put put[ONE_SIDED_CALLS];
  Counter signal[ONE_SIDED_CALLS];
  Counter wait[ONE_SIDED_CALLS];
};

struct RelayPiece {
  u64 offset;
  u32 window;
  u32 peer;
  u32 start;
  u32 bytes;
  u32 signal;
  u32 has_signal;
};

// The slots follow.
struct RelayRing {
  u32 posted;
  u32 unused[15];
  u32 taken;
  u32 padding[15];
  RelayPiece pieces[RELAY_DEPTH];
};

// The slots follow.
struct InboundRing {
  u64 counts;
  u32 unused[30];
  u32 lock;
  u32 padding[31];
  Put pieces[RELAY_DEPTH];
};

struct RelayWait {
  Completion completion;
  InboundRing* inbound;
  Counter wait;
};

struct LandPuts {
  InboundRing* inbound;
};

struct RelayPut {
  Completion completion;
  RelayRing* ring;
  InboundRing* inbound;
  const char* source;
  u64 bytes;
  RelayPiece piece;
};

struct Upload {
  u64* target;
  u64 words;
  u64 data[UPLOAD_BYTES / 8];
};
