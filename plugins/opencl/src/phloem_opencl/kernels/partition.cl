// The assignment of rows to work-items. `threads_per_row` threads process one segment of one row,
// and a work-group processes several rows.
typedef struct {
    long row_count, row_length;
    long threads_per_row;  // a power of two
    long thread_stride;    // between the local ids of a row's threads: above 1 if rows are interleaved
    long segment_count;    // of a row
    long segment_length;
    long groups_per_segment;
} Partition;

typedef struct {
    int rank, leader_id;  // the index among the row's threads, and the local id of rank 0
    bool is_idle;         // it has no row, and only takes part in barriers
    long row, segment;
    long first, stop;     // this thread's elements, in steps of `threads_per_row`
} Thread;

INLINE Thread get_thread(Partition partition) {
    uint id = get_local_id(0), count = partition.threads_per_row, stride = partition.thread_stride;
    long group = get_group_id(0);
    Thread thread;
    thread.rank = id / stride % count;
    thread.leader_id = id - thread.rank * stride;
    thread.segment = divide_index(group, partition.groups_per_segment);
    thread.row = (group - thread.segment * partition.groups_per_segment) * (GROUP_SIZE / count);
    thread.row += stride > 1 ? id % stride : id / count;
    thread.is_idle = thread.row >= partition.row_count;
    if (thread.is_idle) thread.row = 0;
    long start = thread.segment * partition.segment_length;
    thread.first = start + thread.rank;
    thread.stop = thread.is_idle ? 0 : min(start + partition.segment_length, partition.row_length);
    return thread;
}

// The index in `partials` of one reduction's total over one segment of the thread's row.
INLINE long get_partial_index(Partition partition, Thread thread, int reduction, long segment) {
    return (reduction * partition.segment_count + segment) * partition.row_count + thread.row;
}
