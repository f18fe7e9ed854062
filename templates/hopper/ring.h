// The ring of stages, and one side's place in it. The producer waits for `empty`, and consumers for `full`.
struct Ring {
  u32 base, first_rank;  // in the cluster, of the blocks that share their loads
  u32 index = 0, phase = 0;

  DEVICE Barrier barrier(u32 number) const { return {base + BARRIER_OFFSET + 8 * number}; }
  DEVICE Barrier turn_of(u32 consumer) const { return barrier(2 * STAGES + consumer); }
  DEVICE Barrier full() const { return barrier(index); }
  DEVICE Barrier empty() const { return barrier(STAGES + index); }
  DEVICE u32 stage() const { return base + index * BUFFER_BYTES; }

  DEVICE void wait_until_full() const { full().wait(phase); }
  DEVICE void advance() {
    if (++index == STAGES) index = 0, phase ^= 1;
  }
  // A warp takes longer to ask for a small stage than the consumers take over it, so the stages are dealt out.
  DEVICE bool is_for(u32 producer) const { return PRODUCERS == 1 || index % PRODUCERS == producer; }
  // Other blocks' last releases may be on their way even after a cluster barrier, and one that reaches a block that has
  // ended is a fault. So the producer stays until every stage has been freed.
  DEVICE void drain(u32 producer) {
    for (int stage = 0; stage < STAGES; ++stage, advance())
      if (is_for(producer)) empty().wait(phase ^ 1);
  }
  DEVICE void skip(u32 steps) {
    phase ^= (index + steps) / STAGES % 2;
    index = (index + steps) % STAGES;
  }
  // In ping-pong, the two consumers take tiles in turn: one stores its tile while the other has the tensor cores.
  DEVICE void pass_turn() const {
    if constexpr (PINGPONG) turn_of(1 - thread_id() / 128).arrive();
  }
  // Tells every producer that writes to this stage that the caller, a warpgroup or a warp, has done with it.
  DEVICE void release() const {
    if constexpr (RELEASERS == WAVE) sync_wave();
    const u32 member = thread_id() % RELEASERS;
    if (member < CLUSTER) empty().arrive_at(first_rank + member);
  }
};
