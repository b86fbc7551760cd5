// An allocator for torch's CPU tensors that gives the pages of freed tensors to new ones. page_pool.py builds it.
//
// A large tensor is a mapping of its own. When it is freed, its pages are kept. A new tensor is cut from those, or put
// together from several stretches with mremap, which moves pages without copying them. The system is asked for more
// only when none is spare, so the pool never holds more than was once in use at the same time.

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>
#include <vector>

namespace {

// Smaller tensors come from malloc, and a shorter stretch is not worth keeping.
constexpr size_t kSmallest = 128 << 10;
// Each stretch may count as a mapping, of which Linux allows a process 65,530.
constexpr size_t kMostStretches = 20000;

class Pool {
 public:
  std::mutex mutex;
  bool is_on = false;

  // Returns null if malloc is to serve the request.
  void* take(size_t nbytes) {
    if (!is_on || nbytes < kSmallest || nbytes > SIZE_MAX / 2) return nullptr;
    if (stretches_in_use_ + spare_.size() >= kMostStretches) {
      release();
      if (stretches_in_use_ >= kMostStretches) return nullptr;
    }
    const size_t page = getpagesize(), size = (nbytes + page - 1) / page * page;
    std::vector<size_t> stretches;
    char* start;
    if (auto fit = spare_.lower_bound(size); fit != spare_.end()) {
      start = cut(fit, size);
      stretches.push_back(size);
    } else if (!(start = put_together(size, stretches))) {
      return nullptr;
    }
    stretches_in_use_ += stretches.size();
    in_use_[start] = std::move(stretches);
    return start;
  }

  // Returns false if the memory is not the pool's.
  bool give_back(void* data) {
    auto found = in_use_.find(data);
    if (found == in_use_.end()) return false;
    char* start = static_cast<char*>(data);
    for (size_t size : found->second) {
      keep(start, size);
      start += size;
    }
    stretches_in_use_ -= found->second.size();
    in_use_.erase(found);
    return true;
  }

  void release() {
    for (auto [size, start] : spare_) munmap(start, size);
    spare_.clear();
  }

 private:
  // By size. A stretch lies within one mapping, since mremap cannot move more at once.
  using Spare = std::multimap<size_t, char*>;
  Spare spare_;
  std::map<void*, std::vector<size_t>> in_use_;
  size_t stretches_in_use_ = 0;

  void keep(char* start, size_t size) {
    if (is_on && size >= kSmallest) {
      // In front of its equals, because what was used last may still be in the cache.
      spare_.emplace_hint(spare_.lower_bound(size), size, start);
    } else if (size) {
      munmap(start, size);
    }
  }

  char* cut(Spare::iterator stretch, size_t size) {
    auto [whole, start] = *stretch;
    spare_.erase(stretch);
    keep(start + size, whole - size);
    return start;
  }

  char* put_together(size_t size, std::vector<size_t>& stretches) {
    // Addresses that cannot be written to count against no limit on memory.
    void* place = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (place == MAP_FAILED) return nullptr;
    char* start = static_cast<char*>(place);
    size_t done = 0;
    while (done < size && !spare_.empty()) {
      auto next = spare_.lower_bound(size - done);
      if (next == spare_.end()) --next;
      const size_t length = std::min(next->first, size - done);
      char* from = cut(next, length);
      if (mremap(from, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, start + done) == MAP_FAILED) {
        munmap(from, length);
        release();
        break;
      }
      stretches.push_back(length);
      done += length;
    }
    if (done == size) return start;
    if (mprotect(start + done, size - done, PROT_READ | PROT_WRITE) != 0) {
      munmap(start, size);
      return nullptr;
    }
    stretches.push_back(size - done);
    return start;
  }
};

// Never destroyed, since tensors are still freed while the process ends.
Pool& pool = *new Pool;

// oneDNN frees its buffers through whichever allocator is in place by then, so this takes torch's own memory too.
void free_data(void* data) {
  c10::profiledCPUMemoryReporter().Delete(data);
  std::unique_lock lock(pool.mutex);
  if (pool.give_back(data)) return;
  lock.unlock();
  c10::free_cpu(data);
}

struct PoolAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override {
    std::unique_lock lock(pool.mutex);
    void* data = pool.take(nbytes);
    lock.unlock();
    if (!data) data = c10::alloc_cpu(nbytes);  // If memory has run out, this raises torch's usual error.
    c10::profiledCPUMemoryReporter().New(data, nbytes);
    return {data, data, &free_data, c10::Device(c10::DeviceType::CPU)};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &free_data; }

  void copy_data(void* to, const void* from, size_t nbytes) const override { default_copy_data(to, from, nbytes); }
};

}  // namespace

extern "C" {

void install() {
  if (c10::GetCPUAllocator() != c10::GetDefaultCPUAllocator()) return;  // The program has one of its own.
  // A data loader's worker must not be born with the lock held by a thread that it does not have.
  pthread_atfork([] { pool.mutex.lock(); }, [] { pool.mutex.unlock(); }, [] { pool.mutex.unlock(); });
  c10::SetCPUAllocator(new PoolAllocator);
}

void turn(bool is_on) {
  std::lock_guard lock(pool.mutex);
  pool.is_on = is_on;
  if (!is_on) pool.release();
}

void release() {
  std::lock_guard lock(pool.mutex);
  pool.release();
}
}
