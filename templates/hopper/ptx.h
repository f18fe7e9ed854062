// TMA's description of a tensor, which the driver fills in.
struct alignas(128) TensorMap { u64 opaque[16]; };

// Where a tile's rows of A or B start, in the coordinates of their tensor map.
struct Source {
  const TensorMap* map;
  int row, matrix;
  u64 policy;
  int rows;               // of the tile that exist
  const TensorMap* edge;  // a map whose box is just the rows that the tensor's last box has, or else one grain
  int depth;              // of a group along K, which starts at `matrix`
};
// Rows that no other tile reads are `streamed`: L2 drops them before anything else. The others get no priority at all,
// for with `evict_normal`, blocks that read the same rows at the same time take up to twice as long.
DEVICE u64 l2_policy(bool streamed) {
  u64 first, usual;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_unchanged.b64 %0;" : "=l"(usual));
  return streamed ? first : usual;
}

DEVICE void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
// This kernel may have been started before the one ahead of it ended, so no thread touches global memory before it has
// made this call. The next kernel may start early in its turn.
DEVICE void follow_previous_kernel() {
  allow_next_kernel();
  asm volatile("griddepcontrol.wait;" ::: "memory");
}
// Between blocks it orders no data: a releasing arrival would wait for every store to reach L2.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }
// True in one lane of a warp, once all its lanes have come here.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{ .reg .pred chosen; elect.sync _|chosen, -1; selp.u32 %0, 1, 0, chosen; }" : "=r"(elected));
  return elected;
}
DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
// A map in global memory may have been rewritten since the TMA unit last cached it.
DEVICE void acquire_map(const TensorMap* map) {
  if constexpr (MAPS_IN_MEMORY)
    asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(map) : "memory");
}

// An mbarrier in shared memory. Its phase flips each time that all its arrivals, and all the bytes it expects, are in.
struct Barrier {
  u32 address;

  DEVICE void init(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  DEVICE void wait(u32 phase) const {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; "
                 "@!done bra again; }"
                 ::"r"(address), "r"(phase) : "memory");
  }
  DEVICE bool has_ended(u32 phase) const {
    u32 ended;
    asm volatile("{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; "
                 "selp.u32 %0, 1, 0, done; }"
                 : "=r"(ended) : "r"(address), "r"(phase) : "memory");
    return ended;
  }
  DEVICE void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  DEVICE void arrive_expecting(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // At the same barrier in another block of the cluster.
  DEVICE void arrive_at(u32 rank) const {
    if constexpr (CLUSTER == 1) arrive();
    else asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %0, %1; "
                      "mbarrier.arrive.shared::cluster.b64 _, [at]; }"
                      ::"r"(address), "r"(rank) : "memory");
  }
};

// Copies one box to shared memory, with zeros for what lies outside the tensor, and counts its bytes at `landed`.
DEVICE void load_box(u32 to, const Source& from, int inner, int outer, Barrier landed) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
               "[%0], [%1, {%2, %3, %4}], [%5], %6;"
               ::"r"(to), "l"(from.map), "r"(inner), "r"(outer), "r"(from.matrix), "r"(landed.address),
                 "l"(from.policy) : "memory");
}
// One box into every block of the cluster, for one read from L2.
DEVICE void multicast_box(u32 to, const Source& from, int inner, int outer, Barrier landed, u16 ranks) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
               ::"r"(to), "l"(from.map), "r"(inner), "r"(outer), "r"(from.matrix), "r"(landed.address), "h"(ranks),
                 "l"(from.policy) : "memory");
}

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// wgmma uses its registers behind the compiler's back. This keeps other uses on their side of a fence or a wait.
DEVICE void hold(f32& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void hold(i32& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void hold(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
