# Convolutions take subnormal float32 values as zero. Trained weights often hold some, and on many
# processors each one costs over a hundred cycles.

cdef struct Flushing:
    Worker worker
    void* job


cdef void flushing_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Flushing* inner = <Flushing*>context
    cdef unsigned int mode = flush_subnormals()
    inner.worker(inner.job, start, stop, thread)
    restore_subnormals(mode)


cdef void run_flushing(Worker worker, void* job, idx count, idx grain, int team) noexcept nogil:
    cdef Flushing inner = Flushing(worker, job)
    run(flushing_worker, &inner, count, grain, team)
