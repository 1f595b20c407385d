// What the host and the kernels share. src/abi.rs mirrors this file, and documents the fields.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 WARP = 32;
constexpr u32 MAX_THREADS = 512;
constexpr u32 INTERPRETER_THREADS = MAX_THREADS - WARP;
constexpr u32 FLAGGED_THREADS = 512;
constexpr u32 MAX_BLOCKS = 64;
constexpr u32 STAGE_TEAMS = 2;
constexpr u32 MESH_RANKS = 8;
constexpr u32 MAX_SOURCES = 255;
constexpr u32 HEADER_BYTES = 128;
constexpr u32 CREDIT_BYTES = 64;
constexpr u32 GREETING_BYTES = 128;
constexpr u32 TURN_BYTES = 32;
constexpr u32 CHUNK_ALIGN = 64;
constexpr u32 ON_CARD_BYTES = 32 << 10;
constexpr u32 BROKEN_LINK = ~0u;
constexpr u32 INLINE_PROGRAM_BYTES = 1792;
constexpr u32 SHORT_PROGRAM_BYTES = 416;
constexpr u32 FLAGGED_CHUNK_BYTES = 4096;
constexpr u32 FLAGGED_QUEUES = 16;
constexpr u32 BULK_DEPTH = 2;
constexpr u32 UPLOAD_BYTES = 4032;

struct Signature {
  u32 sequence;
  u32 shape;
  u64 count;
};

enum Fault : u32 { NO_FAULT, STOPPED, MISMATCH, DEPARTED, ABANDONED, TIMED_OUT, LINK_FAILED };

// One bit for each rank follows, which is set once that rank has left.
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
  u64 peer;
};

struct Neighbour {
  char* outgoing;
  char* incoming;
  u32* abandoned;
  u64 rank;
};

// The neighbours follow.
struct State {
  u32 failed;
  u32 blocks_ended;
  Status* status;
  u32* queue_counters;
  u32* abandoned;
  char* flagged;
  u32 flagged_bytes;
  u32 rank;
  u64 neighbours;
  u64 ended_before;
  u64 run;
  u32 sequence[MAX_BLOCKS];
  u32 turn[MAX_BLOCKS * STAGE_TEAMS];
};

struct Receipt {
  State* state;
  Status* status;
  u64 number;
  u64 previous;
  u64 last_block;
};

enum Op : u8 { SUM, PROD, MAX, MIN, AVG, PREMULSUM };
enum Type : u8 { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, F8E4M3, F8E5M2, I16, U16 };

struct Arithmetic {
  u64 scalar;
  u32 ranks;
  float share;
  Type type;
  Op op;
  bool only_adds;
  bool scalar_is_address;
  u32 unused;
};

struct Collective {
  Receipt receipt;
  u64 count;
  u32 shape;
  u32 neighbours;
  Arithmetic arithmetic;
};

struct Span {
  char* data;
  u64 bytes;
};

enum Pattern : u32 { EXCHANGE, SPREAD, ONE_SHOT, TWO_SHOTS };

struct Fused {
  Collective call;
  char* region;
  u64 arena_stride;
  u64 longest;
  u32 rank;
  Pattern pattern;
  u32 listeners;
  u32 slot_bytes;
  u32 team_threads;
  u32 contributors;
  Span send[MESH_RANKS];
  Span receive[MESH_RANKS];
};

enum Access : u32 { PRIVATE, READABLE, WRITABLE, ON_CARD };

struct Offer {
  char* source;
  char* target;
};

struct Staged {
  Fused fused;
  char* turns;
  u32 stage_blocks;
  u32 chunk_bytes;
  u32 direct_chunk_bytes;
  Access access;
  u64 teams;
  Offer offers[MESH_RANKS];
};

struct Link {
  char* ring;
  char* credits;
  u64 twin;
  u32 counters;
  u32 peer;
  u32 slot_bytes;
  u16 depth;
  u16 proxied;
};

template <u32 INLINE_BYTES>
struct Program {
  const char* uploaded;
  u64 length;
  alignas(8) char bytes[INLINE_BYTES];
};

enum Store : u8 { INPUT, OUTPUT, SCRATCH, INCOMING, OUTGOING };
enum Form : u8 { RAW, PARTIAL, FINAL };

struct Operand {
  u32 index;
  Store store;
  Form form;
  u16 unused;
};

struct Step {
  u32 operands;
  u32 block;
  u32 span;
  u16 sources;
  u16 destinations;
  Form result;
  Store side;
  u8 unused[6];
};

struct Lane {
  u32 first_step;
  u32 steps;
  u32 first_link;
  u32 links;
};

struct Interpreted {
  Collective call;
  char* buffers[2];
  char* scratch;
  u64 segment_bytes;
  u64 rounds;
  u32 ends[2];
  u32 per_rank[2];
  u32 lane_scratch_bytes;
  u32 chunk_bytes;
  u32 parts;
  u32 blocks;
  u32 lanes;
  u32 team_threads;
  u32 widest_step;
  u32 steps_at;
  u32 operands_at;
  u32 links_at;
  u64 pair_element_bytes;
  Program<INLINE_PROGRAM_BYTES> program;
};

struct Message {
  char* data;
  char* other;
  u64 bytes;
  u32 shape;
  u32 chunk_bytes;
  u64 count;
};

enum Way : u16 { SENDS, RECEIVES, TO_SELF };

struct Route {
  Link link;
  u32 bulk_bytes;
  u32 first_message;
  u32 messages;
  u32 first_team;
  u32 teams;
  u16 queues;
  Way way;
};

template <u32 INLINE_BYTES>
struct MessagesUpTo {
  Receipt receipt;
  u32 routes;
  u32 team_threads;
  Program<INLINE_BYTES> program;
};

using Messages = MessagesUpTo<INLINE_PROGRAM_BYTES>;
using FewMessages = MessagesUpTo<SHORT_PROGRAM_BYTES>;

struct Upload {
  u64* target;
  u64 words;
  u64 data[UPLOAD_BYTES / 8];
};

static_assert(sizeof(Status) == 80 && sizeof(State) == 840 && sizeof(Neighbour) == 32);
static_assert(sizeof(Collective) == 80 && sizeof(Fused) == 384 && sizeof(Staged) == 544);
static_assert(sizeof(Link) == 40 && sizeof(Step) == 24 && sizeof(Interpreted) == 1992);
static_assert(sizeof(Message) == 40 && sizeof(Route) == 64 && sizeof(Messages) == 1856 && sizeof(FewMessages) == 480);
