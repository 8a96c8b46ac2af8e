// Runs blocks one after another, and a block's threads as fibers. A thread runs until it must wait, and a warp as far
// as it can before the next starts, so a missing barrier gives a wrong result in one of the two orders.
#include "runtime.h"

#include <link.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
constexpr unsigned MOST_THREADS = 1024, MOST_SHARED = 227 << 10, SHARED_GUARD = 4 << 10;
constexpr size_t STACK = (256 << 10) + 320;  // no power of two, or all the stacks would share a few sets of the cache
constexpr unsigned char POISON = 0xFF;       // NaN as a float of any size

alignas(1024) unsigned char dynamic_shared[MOST_SHARED + SHARED_GUARD];
long long cycles;

namespace {
enum State { READY, AT_WARP, AT_WAVE, AT_BLOCK, DONE };

struct Thread {
  jmp_buf place;  // _longjmp makes no system call, as swapcontext does
  bool parked;    // `place` is the top of `fiber`
  State state;
  dim3 index;
  const char* name;  // of the warp operation that it waits in
  unsigned mask;
  int line;  // of the barrier that it waits at
  Bits argument, answer;
  Result result;
};

struct Warp {
  unsigned live, waiting;
  Bits values[32];
};

Thread threads[MOST_THREADS], *running;
Warp warps[MOST_THREADS / 32];
jmp_buf scheduler, launcher;
char message[400], *stacks;
unsigned count, votes, counted_votes;
void (*body)(void**);
void** arguments;

void pause(State state) {
  running->state = state;
  if (!_setjmp(running->place)) _longjmp(scheduler, 1);
}

void fiber() {
  for (;;) {
    running->parked = false;
    body(arguments);
    running->parked = true;
    pause(DONE);
  }
}

void resume(Thread& thread, bool started) {
  running = &thread, threadIdx = thread.index;
  if (_setjmp(scheduler)) return;
  if (started) _longjmp(thread.place, 1);
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks + (&thread - threads) * STACK, context.uc_stack.ss_size = STACK;
  makecontext(&context, fiber, 0);
  setcontext(&context);
}

// Ends the operation that `lane` waits in, if all the lanes that it names have come or have exited.
bool complete(Warp& warp, Thread* lanes, int lane) {
  const unsigned mask = lanes[lane].mask, present = mask & warp.live;
  if (present & ~warp.waiting) return false;
  for (unsigned left = present; left; left &= left - 1) {
    const Thread& other = lanes[__builtin_ctz(left)];
    if (other.mask != mask || (other.name != lanes[lane].name && strcmp(other.name, lanes[lane].name))) return false;
  }
  for (unsigned left = present; left; left &= left - 1) {
    Thread& other = lanes[__builtin_ctz(left)];
    other.answer = other.result(warp.values, present, other.argument), other.state = READY;
  }
  warp.waiting &= ~present;
  return true;
}

void run_warp(Warp& warp, Thread* lanes, bool reverse, bool first_turn) {
  for (bool moved = true; moved; first_turn = false) {
    moved = false;
    for (int n = 0; n < 32; n++) {
      const int lane = reverse ? 31 - n : n;
      if (!(warp.live >> lane & 1) || lanes[lane].state != READY) continue;
      resume(lanes[lane], !first_turn || lanes[lane].parked);
      if (lanes[lane].state == DONE) warp.live &= ~(1u << lane);
    }
    for (int lane = 0; lane < 32; lane++)
      if (warp.waiting >> lane & 1) moved |= complete(warp, lanes, lane);
  }
  if (!warp.waiting) return;
  const Thread& stuck = lanes[__builtin_ctz(warp.waiting)];
  threadIdx = stuck.index;
  fail("%s with the mask 0x%08x waits for ever: lanes that it names wait for something else", stuck.name, stuck.mask);
}

// Ends the wave operation of the first lane that waits in one, or in reverse of the last, with all lanes that wait in the
// same kind. The others are inactive, as in a branch that they did not take. False if no lane waits.
bool complete_wave(unsigned first, bool reverse) {
  Thread* const lanes = threads + first;
  const auto value = [&](unsigned lane) { return warps[(first + lane) / 32].values[lane % 32]; };
  Bits waiting = 0, voting = 0, ballot = 0;
  for (unsigned lane = 0; lane < 64 && first + lane < count; lane++)
    if (lanes[lane].state == AT_WAVE) waiting |= 1ull << lane, voting |= Bits(int(lanes[lane].argument) == BALLOT) << lane;
  if (!waiting) return false;
  const bool is_ballot = voting >> (reverse ? 63 - __builtin_clzll(waiting) : __builtin_ctzll(waiting)) & 1;
  const Bits active = is_ballot ? voting : waiting & ~voting;
  for (Bits left = voting; left; left &= left - 1) ballot |= value(__builtin_ctzll(left)) << __builtin_ctzll(left);
  for (Bits left = active; left; left &= left - 1) {
    Thread& thread = lanes[__builtin_ctzll(left)];
    thread.answer = is_ballot ? ballot : active >> thread.argument & 1 ? value(thread.argument) : ~0ull;
    thread.state = READY;
  }
  return true;
}

// Two warps, or one if it is the block's last. Only HIP's functions make them wait for each other.
void run_wave(unsigned wave, unsigned used_warps, bool reverse, bool first_turn) {
  do {
    for (unsigned n = 0; n < 2; n++)
      if (const unsigned w = 2 * wave + (n ^ reverse); w < used_warps) run_warp(warps[w], threads + 32 * w, reverse, first_turn);
    first_turn = false;
  } while (complete_wave(64 * wave, reverse));
}

// False once every thread has exited. As on a GPU, those that have are not waited for.
bool open_barrier() {
  const Thread* first = nullptr;
  for (Thread* thread = threads; thread < threads + count; thread++) {
    if (thread->state == DONE) continue;
    first = first ? first : thread, threadIdx = thread->index, thread->state = READY;
    if (thread->line != first->line)
      fail("__syncthreads on line %d waits for ever: other threads wait at line %d", thread->line, first->line);
  }
  counted_votes = votes, votes = 0;
  return first;
}

void run_block(bool reverse) {
  const unsigned used = (count + 31) / 32;
  for (unsigned w = 0; w < used; w++) warps[w].waiting = 0, warps[w].live = count - 32 * w < 32 ? ~(~0u << count % 32) : ~0u;
  for (unsigned t = 0; t < count; t++) threads[t].state = READY;
  bool first_turn = true;
  do {
    for (unsigned n = 0, waves = (used + 1) / 2; n < waves; n++) run_wave(reverse ? waves - 1 - n : n, used, reverse, first_turn);
    first_turn = false;
  } while (open_barrier());
}

struct Segment { void* start; size_t size; };

// The kernels' `__shared__` variables are this library's thread-local ones.
Segment static_shared() {
  static thread_local volatile char first_use_allocates;
  first_use_allocates = 0;
  Segment found = {(void*)&first_use_allocates, 0};
  dl_iterate_phdr([](dl_phdr_info* library, size_t, void* data) {
    Segment& found = *(Segment*)data;
    for (const auto* part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++)
      if (part->p_type == PT_TLS && size_t((char*)found.start - (char*)library->dlpi_tls_data) < part->p_memsz)
        return found = {library->dlpi_tls_data, part->p_memsz}, 1;
    return 0;
  }, &found);
  return found;
}

dim3 unravel(Bits n, dim3 size) { return {unsigned(n % size.x), unsigned(n / size.x % size.y), unsigned(n / size.x / size.y)}; }
Bits volume(dim3 size) { return (Bits)size.x * size.y * size.z; }

void run_grid(const Launch& launch) {
  const Segment shared = static_shared();
  unsigned char* const guard = dynamic_shared + launch.shared;
  memset(guard, POISON, SHARED_GUARD);
  for (Bits n = 0, blocks = volume(gridDim); n < blocks; n++) {
    blockIdx = unravel(launch.reverse ? blocks - 1 - n : n, gridDim);
    memset(shared.start, POISON, shared.size);
    memset(dynamic_shared, POISON, launch.shared);
    run_block(launch.reverse);
  }
  for (unsigned n = 0; n < SHARED_GUARD; n++)
    if (guard[n] != POISON) fail("this or an earlier thread wrote past %u bytes of dynamic shared memory", launch.shared);
}

void on_signal(int number) { fail(number == SIGSEGV ? "an illegal address" : "an integer is divided by zero"); }
}  // namespace

const char* run(const Launch& launch, void (*thread)(void**)) {
  gridDim = launch.grid, blockDim = launch.block, body = thread, arguments = launch.values, votes = 0;
  if (!volume(gridDim) || gridDim.x >> 31 || gridDim.y > 65535 || gridDim.z > 65535) return "a GPU refuses this grid";
  if (!volume(blockDim) || volume(blockDim) > MOST_THREADS || blockDim.z > 64) return "a GPU refuses this block";
  if (launch.shared > MOST_SHARED) return "a GPU refuses this much shared memory";
  count = volume(blockDim);
  for (unsigned t = 0; t < count; t++) threads[t].index = unravel(t, blockDim);
  if (!stacks) stacks = (char*)mmap(0, MOST_THREADS * STACK, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  struct sigaction own = {}, on_address, on_division;
  own.sa_handler = on_signal, own.sa_flags = SA_NODEFER;
  sigaction(SIGSEGV, &own, &on_address), sigaction(SIGFPE, &own, &on_division);
  message[0] = cycles = 0;
  if (!_setjmp(launcher)) run_grid(launch);
  sigaction(SIGSEGV, &on_address, nullptr), sigaction(SIGFPE, &on_division, nullptr);
  *launch.cycles = cycles;
  return message[0] ? message : nullptr;
}

void fail(const char* format, ...) {
  const int used = sprintf(message, "block (%u, %u, %u), thread (%u, %u, %u): ", blockIdx.x, blockIdx.y, blockIdx.z,
                           threadIdx.x, threadIdx.y, threadIdx.z);
  va_list values;
  va_start(values, format);
  vsnprintf(message + used, sizeof message - used, format, values);
  va_end(values);
  _longjmp(launcher, 1);
}

int meet_block(int line, bool vote) {
  running->line = line, votes += vote;
  pause(AT_BLOCK);
  return counted_votes;
}

Bits meet_warp(const char* name, unsigned mask, Bits value, Bits argument, Result result) {
  const unsigned t = running - threads, lane = t % 32;
  if (!(mask >> lane & 1)) fail("%s has the mask 0x%08x, which leaves out its own lane", name, mask);
  running->name = name, running->mask = mask, running->argument = argument, running->result = result;
  warps[t / 32].values[lane] = value, warps[t / 32].waiting |= 1u << lane;
  pause(AT_WARP);
  return running->answer;
}

Bits meet_wave(Bits value, int source) {
  const unsigned t = running - threads;
  running->argument = source, warps[t / 32].values[t % 32] = value;
  pause(AT_WAVE);
  return running->answer;
}

// A lane that takes no part gives an undefined value, which is harmless unless it is used.
Bits read_lane(const Bits* values, unsigned present, Bits lane) { return present >> lane & 1 ? values[lane] : ~0ull; }

Bits lanes_with(const Bits* values, unsigned present, Bits value) {
  unsigned lanes = 0;
  for (int lane = 0; lane < 32; lane++) lanes |= unsigned(values[lane] == value) << lane;
  return lanes & present;
}
}  // namespace emulator

// What -fsanitize-coverage calls in every basic block.
extern "C" void __sanitizer_cov_trace_pc() { emulator::cycles += 4; }

// What -fsanitize calls. Its own library would end the process.
struct Place { const char* file; unsigned line; };
#define REPORT(check, text) \
  extern "C" void __ubsan_handle_##check##_abort(const Place* at) { emulator::fail("%s:%u: " text, at->file, at->line); }
REPORT(type_mismatch_v1, "a misaligned address")
REPORT(out_of_bounds, "an index is outside its array")
REPORT(shift_out_of_bounds, "a shift by a negative count, or by the type's width or more")
REPORT(divrem_overflow, "an integer is divided by zero")
REPORT(add_overflow, "a signed sum overflows")
REPORT(sub_overflow, "a signed difference overflows")
REPORT(mul_overflow, "a signed product overflows")
REPORT(negate_overflow, "a negation overflows")
