# Records by their numbers: which ones, where they are, and their bytes.

ctypedef fused Edge:
    uint32_t
    int64_t

cdef enum:
    FEISTEL_ROUNDS = 4
    CELLS_AT_ONCE = 64
    EDGES_AHEAD = 16
    ROWS_AHEAD = 32


cdef inline uint64_t scaled_hash(uint64_t value, uint64_t limit) noexcept nogil:
    """A number below `limit`, by SplitMix64's mixer."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9ULL
    value = (value ^ value >> 27) * 0x94D049BB133111EBULL
    return (value >> 32) * limit >> 32


cdef inline void shuffle_cells(uint64_t *high, uint64_t *low, size_t count, uint64_t side, const uint64_t *keys) noexcept nogil:
    """A Feistel network, which permutes the cells of a square. It takes several at once, whose steps then overlap."""
    cdef size_t turn, i
    for turn in range(<size_t>FEISTEL_ROUNDS):
        for i in range(count):
            high[i] += scaled_hash(low[i] + keys[2 * turn], side)
            high[i] -= side * (high[i] >= side)
        for i in range(count):
            low[i] += scaled_hash(high[i] + keys[2 * turn + 1], side)
            low[i] -= side * (low[i] >= side)


@cython.cdivision(True)
def permute(const int64_t[::1] places, uint64_t count, const uint64_t[::1] keys):
    cdef uint64_t side = max(math.isqrt(count) + 1, 16)
    cdef uint64_t[CELLS_AT_ONCE] high, low
    cdef cnp.ndarray result = new_array(places.shape[0], cnp.NPY_INT64)
    cdef int64_t *numbers = <int64_t *>cnp.PyArray_DATA(result)
    cdef Py_ssize_t first = 0, cells, i
    if keys.shape[0] < 2 * FEISTEL_ROUNDS or count >> 62:
        raise ValueError("Too few keys, or too many records.")
    with nogil:
        while first < places.shape[0]:
            cells = min(places.shape[0] - first, CELLS_AT_ONCE)
            for i in range(cells):
                if <uint64_t>places[first + i] >= count:
                    raise IndexError(places[first + i])
                high[i], low[i] = <uint64_t>places[first + i] // side, <uint64_t>places[first + i] % side
            shuffle_cells(high, low, cells, side, &keys[0])
            for i in range(cells):
                while high[i] * side + low[i] >= count:  # Going on along the cycle keeps it a permutation.
                    shuffle_cells(&high[i], &low[i], 1, side, &keys[0])
                numbers[first + i] = high[i] * side + low[i]
            first += cells
    return result


def locate(const int64_t[::1] items, const int64_t[::1] bases, const int64_t[::1] first_numbers, const Edge[::1] edges, Pool pool=None):
    cdef Py_ssize_t files = bases.shape[0] - 1, i, file, span
    if files < 0 or first_numbers.shape[0] != files or bases[0] or edges.shape[0] != bases[files] + files:
        raise ValueError("The arrays do not belong together.")
    cdef size_t room = items.shape[0] * sizeof(Row)
    cdef cnp.ndarray result = np.empty(items.shape[0], ROW) if pool is None else pool.take(room).view(ROW)
    cdef Row *rows = <Row *>cnp.PyArray_DATA(result)
    cdef int64_t item, offset, size
    with nogil:
        for i in range(items.shape[0]):
            item = items[i]
            if not 0 <= item < bases[files]:
                raise IndexError(item)
            if i + EDGES_AHEAD < items.shape[0]:
                prefetch(&edges[0], items[i + EDGES_AHEAD] * sizeof(Edge))
            file, span = 0, files
            while span > 1:
                file += (span >> 1) * (bases[file + (span >> 1)] <= item)
                span -= span >> 1
            offset = edges[item + file]
            size = edges[item + file + 1] - offset - FRAME_OVERHEAD
            rows[i] = Row(0, size, file, first_numbers[file] + item - bases[file], offset, 0)
    return result


cdef inline Py_ssize_t shelf_of(int64_t index, const int64_t *stops, Py_ssize_t shelves) noexcept nogil:
    cdef Py_ssize_t shelf = 0, i
    for i in range(shelves - 1):
        shelf += index >= stops[i]
    return shelf


cdef inline void expect_row(const Row *rows, const int64_t[::1] order, Py_ssize_t i) noexcept nogil:
    if i < order.shape[0]:
        prefetch(&rows[order[i]].start, 0)
        prefetch(&rows[order[i]].offset, 0)  # A row may span two cache lines.


def lay_out(cnp.ndarray row_array not None, const int64_t[::1] order, const int64_t[::1] stops, int64_t start):
    cdef Row *rows = rows_in(row_array, order)
    cdef int64_t[::1] filled = np.full(max(stops.shape[0], 1), start, np.int64)
    cdef Py_ssize_t i, shelf
    with nogil:
        for i in range(order.shape[0]):
            expect_row(rows, order, i + ROWS_AHEAD)
            shelf = shelf_of(order[i], &stops[0], stops.shape[0])
            rows[order[i]].start = filled[shelf] + HEADER_SIZE
            filled[shelf] += rows[order[i]].size + FRAME_OVERHEAD


def gather(tuple shelves not None, const int64_t[::1] stops, cnp.ndarray row_array not None, const int64_t[::1] order, list paths not None):
    cdef const Row *rows = rows_in(row_array, order)
    cdef cnp.ndarray scratch = new_array(SCRATCH_SIZE + 2 * PAGE, cnp.NPY_UINT8)
    cdef cnp.ndarray names = new_array(len(paths), cnp.NPY_INTP)
    cdef cnp.ndarray wanted = new_array(order.shape[0] * sizeof(Wanted), cnp.NPY_UINT8)
    cdef cnp.ndarray extents = new_array(len(shelves) * sizeof(Span), cnp.NPY_UINT8), data
    cdef const char **pointers = <const char **>cnp.PyArray_DATA(names)
    cdef Wanted *frames = <Wanted *>cnp.PyArray_DATA(wanted)
    cdef Span *spans = <Span *>cnp.PyArray_DATA(extents)
    cdef Py_ssize_t i, files = len(paths)
    cdef int64_t file = 0
    cdef int failure = 0
    cdef Row row
    cdef Span shelf
    if not order.shape[0]:
        return None
    if not 0 < len(shelves) == stops.shape[0]:
        raise ValueError("Each shelf needs a stop.")
    for i, data in enumerate(shelves):
        if data is None or not cnp.PyArray_ISCARRAY(data):
            raise ValueError("A shelf must be contiguous.")
        spans[i] = span_of_array(data)
    for i in range(files):
        pointers[i] = <const char *>span_of(paths[i]).at
    cdef Gather job = Gather(frames, order.shape[0], pointers, <uint8_t *>cnp.PyArray_DATA(scratch))
    with nogil:
        for i in range(order.shape[0]):
            expect_row(rows, order, i + ROWS_AHEAD)
            row, shelf = rows[order[i]], spans[shelf_of(order[i], &stops[0], stops.shape[0])]
            if not (lies_inside(row, span_size(shelf)) and 0 <= row.file < files and 0 <= row.offset < 1LL << 62):
                raise ValueError("A row lies outside its block or the files.")
            frames[i] = Wanted(row.file, row.offset, row.size + FRAME_OVERHEAD, <uint8_t *>shelf.at + row.start - HEADER_SIZE)
        failure = gather_frames(&job, &file)
    return (file, max(failure, 0)) if failure else None


cdef Row *rows_in(cnp.ndarray rows, const int64_t[::1] order) except NULL:
    if rows.descr != ROW or not cnp.PyArray_ISCARRAY(rows):
        raise ValueError("Rows must be contiguous.")
    cdef Py_ssize_t i, count = cnp.PyArray_SIZE(rows)
    for i in range(order.shape[0]):
        if not 0 <= order[i] < count:
            raise IndexError(order[i])
    return <Row *>cnp.PyArray_DATA(rows)


def read_into(int descriptor, uint8_t[::1] target, int64_t offset):
    cdef int64_t count = 0
    cdef int failure = 0
    if target.shape[0]:
        with nogil:
            count = read_at(descriptor, &target[0], target.shape[0], offset)
            failure = errno
    if count < 0:
        raise OSError(failure, os.strerror(failure))
    return count


def frame_ends(int descriptor, int64_t file_size, int64_t offset, size_t most):
    cdef cnp.ndarray ends = new_array(most, cnp.NPY_INT64), scratch = aligned_bytes(SCRATCH_SIZE)
    cdef int64_t *first = <int64_t *>cnp.PyArray_DATA(ends)
    cdef uint8_t *memory = <uint8_t *>cnp.PyArray_DATA(scratch)
    if offset < 0:
        raise ValueError("An offset cannot be negative.")
    with nogil:
        most = walk_headers(descriptor, file_size, &offset, first, most, memory)
    return ends[:most]
