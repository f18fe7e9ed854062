// In ping-pong, parcels in the ring would hold up the other consumer's steps until this one's formula had read them.
// So they have SLOTS of their own, which a warp of their own fills as soon as they are free. Each consumer has its own
// barriers to wait at, so that it sees every phase of them. Asking L2 for the parcels ahead was measured to be slower.
struct Staged {
  static constexpr int STEPS = 0;
  static constexpr u32 WARP = 3;
  u32 base, phases = 0;  // a bit for each slot

  DEVICE Barrier empty(u32 slot) const { return {base + SLOT_BARRIERS + 8 * slot}; }
  DEVICE Barrier full(u32 consumer, u32 slot) const { return empty((1 + consumer) * SLOTS + slot); }
  DEVICE void init() const {
    for (u32 slot = 0; slot < SLOTS; ++slot) empty(slot).init(4), full(0, slot).init(1), full(1, slot).init(1);
  }
  DEVICE u32 next_phase(u32 slot) {
    phases ^= 1 << slot;
    return ~phases >> slot & 1;
  }

  DEVICE void produce(const Tile& tile, u32 consumer) {
    _Pragma("unroll 1") for (u32 parcel = 0; parcel < Parcel::COUNT; ++parcel) {
      const u32 slot = parcel % SLOTS;
      empty(slot).wait(next_phase(slot) ^ 1);
      if (!is_elected()) continue;
      full(consumer, slot).arrive_expecting(Parcel::BYTES);
      Parcel::load(base + SLOTS_OFFSET + slot * Parcel::BYTES, tile, parcel, full(consumer, slot));
    }
  }

  // The operands of one of the warp's boxes, which it must take in order.
  DEVICE void take(Output::Operands<2>* operands, const Wave& wave, int box, int atoms) {
    const u32 slot = box % SLOTS;
    full(wave.id / 4, slot).wait(next_phase(slot));
    Parcel::read(operands, lds + SLOTS_OFFSET + slot * Parcel::BYTES, wave, wave.row, atoms);
    Parcel::finish_reading();
    sync_wave();
    if (wave.lane == 0) empty(slot).arrive();
  }
};
