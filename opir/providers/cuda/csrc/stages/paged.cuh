// The write into a paged cache computes nothing: the skeleton stores each row in its slot.
INLINE auto write_paged_cache(auto x) { return x; }
