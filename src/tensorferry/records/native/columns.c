#include "columns.h"

#define HASH_MULTIPLIER 0x9e3779b97f4a7c15u

/* Bytes up to `readable` may be loaded. The last step is one to one, which `has_name` relies on. */
INLINE uint64_t hash_name(Span name, const uint8_t *readable) {
    uint64_t hash = 0, last = 0;
    for (; span_size(name) > 8; name.at += 8) hash = ((hash >> 32 | hash << 32) ^ load64(name.at)) * HASH_MULTIPLIER;
    if (LIKELY(name.at < name.end && readable - name.at >= 8)) {
        last = low_bytes(load64(name.at), span_size(name));
    } else {
        for (size_t i = 0; i < span_size(name); i++) last |= (uint64_t)name.at[i] << (8 * i);
    }
    return ((hash >> 32 | hash << 32) ^ last) * HASH_MULTIPLIER;
}

/* Given equal hashes, equal leading words mean that the last ones are equal too. */
INLINE bool has_name(const Column *column, Span name, uint64_t hash) {
    if (column->name_hash != hash || span_size(column->name) != span_size(name)) return false;
    for (size_t i = 0; i + 8 < span_size(name); i += 8) {
        if (load64(column->name.at + i) != load64(name.at + i)) return false;
    }
    return true;
}

/* The slot of the column of this name, or the empty one where it would go. */
static Column **find_slot(const Table *table, Span name, uint64_t hash, bool is_list) {
    size_t slot = hash >> (64 - table->slot_bits);
    for (;; slot = (slot + 1) & (((size_t)1 << table->slot_bits) - 1)) {
        Column *column = table->slots[slot];
        if (!column || LIKELY(has_name(column, name, hash) && column->is_list == is_list)) return &table->slots[slot];
    }
}

/* Most writers keep one order of features, and the processor can run on with a guess while it checks it. The hash
   table is for the others: protobuf's C++ library shuffles the features of each record. */
INLINE Column *find_column(const Table *table, Column *latest, Span name, const uint8_t *readable, bool is_list) {
    uint64_t hash = hash_name(name, readable);
    Column *column = latest->follower;
    if (UNLIKELY(!has_name(column, name, hash) || column->is_list != is_list)) {
        if (!(column = *find_slot(table, name, hash, is_list))) return NULL;
        latest->follower = column;
    }
    return column;
}

/* A misfit is only noted here, since a later entry of the same name may yet replace the feature. */
static void note_misfit(Column *column, Status status) {
    Feature *feature = &column->feature;
    size_t count = (feature->values.size - feature->start) / item_size(feature->wanted);
    if (column->misfit.status == DECODED) column->misfit = (Misfit){status, feature->found, count};
}

static Status end_cell(Column *column) {
    Feature *feature = &column->feature;
    Status status = DECODED;
    if (feature->found == KIND_NONE) status = merge_feature(feature, column->fallback);
    if (status != DECODED) return status;

    if (column->tagged) {
        uint8_t kind = (uint8_t)feature->found;
        if (append(&column->kinds, &kind, 1) != DECODED) return NO_MEMORY;
    } else if (feature->found != KIND_NONE && feature->found != feature->wanted) {
        note_misfit(column, WRONG_KIND);
    } else if (column->cell_size != ANY_SIZE) {
        if (feature->found == KIND_NONE) note_misfit(column, MISSING);
        if (feature->values.size - feature->start != column->cell_size) note_misfit(column, WRONG_COUNT);
    }
    if (column->cell_size == ANY_SIZE) {
        int64_t count = (int64_t)(feature->values.size / item_size(feature->wanted));
        status = append(&column->cell_ends, &count, sizeof count);
    }
    feature->start = feature->values.size;
    feature->found = KIND_NONE;
    return status;
}

static Status read_steps(Column *column, Span feature_list) {
    Field field;
    Status status = DECODED;
    while (status == DECODED && feature_list.at < feature_list.end) {
        if (!read_field(&feature_list, &field)) return MALFORMED;
        if (field.tag != TAG(1, WIRE_BYTES)) continue;
        status = merge_feature(&column->feature, field.body);
        if (status == DECODED) status = end_cell(column);
        column->cells++;
    }
    return status;
}

static Status read_list_entry(Column *column, Span entry) {
    column->cells = column->cells_before_row;
    column->feature.start = column->size_before_row;
    if (column->cell_size == ANY_SIZE) column->cell_ends.size = (column->cells + 1) * sizeof(int64_t);
    if (column->tagged) column->kinds.size = column->cells;
    column->misfit.status = DECODED;
    clear_feature(&column->feature);

    Field field;
    Status status = DECODED;
    while (status == DECODED && entry.at < entry.end) {
        if (!read_field(&entry, &field)) return MALFORMED;
        if (field.tag == TAG(2, WIRE_BYTES)) status = read_steps(column, field.body);
    }
    return status;
}

/* Most entries of a table hold one number, and all writers lay those out alike:

       0a <size> 0a <name size> <name> 12 <n + 4> <kind tag> <n + 2> 0a <n> <n bytes>

   The opening is the four bytes before the name, and the heading the six after it. */
typedef struct NumberLayout {
    uint64_t heading, value_bits, checked_bits, continuation;
} NumberLayout;

#define OPENING_BITS 0xffff80ffu
#define NO_OPENING UINT32_MAX
#define NO_HEADING UINT64_MAX
#define HEADING(kind, n) (0x000a02000412u + (n) * 0x010001000100u + (TAG(kind, WIRE_BYTES) << 16))
#define BITS(n) (UINT64_MAX >> (64 - 8 * (n)))
#define VARINT(n) {HEADING(KIND_INT64, n), BITS(n), CONTINUATION_BITS & BITS(n), (CONTINUATION_BITS & BITS(n)) >> 8}
#define FLOATS(n) {(n) % 4 ? NO_HEADING : HEADING(KIND_FLOAT, n), BITS(n), 0, 0}
#define OF_EACH_SIZE(LAYOUT) {LAYOUT(1), LAYOUT(2), LAYOUT(3), LAYOUT(4), LAYOUT(5), LAYOUT(6), LAYOUT(7), LAYOUT(8)}

static const NumberLayout VARINT_LAYOUTS[] = OF_EACH_SIZE(VARINT), FLOAT_LAYOUTS[] = OF_EACH_SIZE(FLOATS);

static void expect_numbers(Column *column) {
    size_t size = span_size(column->name), last = (size - 1) % 8 + 1;
    Kind kind = column->feature.wanted;
    column->opening = NO_OPENING;
    if (column->is_list || (kind != KIND_INT64 && kind != KIND_FLOAT) || !size || size >= 0x80) return;
    column->opening = 0x000a000au | (uint32_t)size << 24;
    column->layouts = kind == KIND_INT64 ? VARINT_LAYOUTS : FLOAT_LAYOUTS;
    column->name_end = 0, column->name_end_bits = low_bytes(UINT64_MAX, last);
    memcpy(&column->name_end, column->name.end - last, last);
}

INLINE bool opens_entry_of(const Column *column, const uint8_t *entry) {
    if ((load32(entry) & OPENING_BITS) != column->opening) return false;
    size_t i = 0;
    for (; i + 8 < entry[3]; i += 8) {
        if (load64(column->name.at + i) != load64(entry + 4 + i)) return false;
    }
    return (load64(entry + 4 + i) & column->name_end_bits) == column->name_end;
}

/* Takes such entries from `map`, and leaves the first other one to the general code. */
static const uint8_t *take_scalar_entries(Table *table, Span map, const uint8_t *readable) {
    const uint8_t *at = map.at;
    if (readable - at < 8) return at;
    const uint8_t *end = readable - map.end < 8 ? readable - 8 : map.end;
    Column *latest = table->latest;
    for (;;) {
        size_t size = 2u + at[1], name_size = at[3], value_size = size - name_size - 10;
        if (value_size < 1 || value_size > 8 || size > (size_t)(end - at)) break;
        Column *column = latest->follower;
        if (UNLIKELY(!opens_entry_of(column, at))) {
            Span name = {at + 4, at + 4 + name_size};
            column = *find_slot(table, name, hash_name(name, readable), false);
            if (!column || (load32(at) & OPENING_BITS) != column->opening) break;
            latest->follower = column;
        }
        const NumberLayout *layout = &column->layouts[value_size - 1];
        uint64_t value = load64(at + 10 + name_size) & layout->value_bits;
        if (low_bytes(load64(at + 4 + name_size), 6) != layout->heading) break;
        if ((value & layout->checked_bits) != layout->continuation) break;

        Feature *feature = &column->feature;
        size_t start = feature->start;
        uint8_t *out = feature->values.data + start;
        if (feature->values.capacity - start < 8) break;
        if (feature->wanted == KIND_INT64) value = join_septets(value), value_size = 8;
        feature->values.size = start + value_size, feature->found = feature->wanted;
        memcpy(out, &value, 8);
        prefetch(out, 128); /* The processor cannot follow so many columns itself. */
        at += size, latest = column;
    }
    table->latest = latest;
    return at;
}

static Status read_entry(Table *table, Span entry, const uint8_t *readable, bool is_list) {
    Span name;
    if (read_entry_key(entry, &name) != DECODED) return MALFORMED;
    Column *column = table->latest ? find_column(table, table->latest, name, readable, is_list) : NULL;
    if (!column) {
        table->unexpected = name;
        return table->closed ? UNEXPECTED : DECODED;
    }
    table->latest = column;
    return is_list ? read_list_entry(column, entry) : read_entry_value(&column->feature, entry);
}

static Status read_map(Table *table, Span map, const uint8_t *readable, bool is_list) {
    Field field;
    Status status = DECODED;
    while (status == DECODED && map.at < map.end) {
        if (!is_list && table->latest) map.at = take_scalar_entries(table, map, readable);
        if (map.at == map.end) break;
        if (!read_field(&map, &field)) return MALFORMED;
        if (field.tag == TAG(1, WIRE_BYTES)) status = read_entry(table, field.body, readable, is_list);
    }
    return status;
}

static Status end_list(Column *column) {
    int64_t cells = (int64_t)column->cells;
    column->cells_before_row = column->cells;
    column->size_before_row = column->feature.values.size;
    return append(&column->row_ends, &cells, sizeof cells);
}

static Status end_row(Table *table) {
    for (Column *column = table->columns, *end = column + table->column_count; column < end; column++) {
        Feature *feature = &column->feature;
        if (LIKELY(feature->found == feature->wanted && feature->values.size - feature->start == column->cell_size)) {
            feature->start = feature->values.size;
            feature->found = KIND_NONE;
            continue;
        }
        Status status = column->is_list ? end_list(column) : end_cell(column);
        if (status != DECODED) return status;
        if (column->misfit.status != DECODED) {
            table->at_fault = column;
            return column->misfit.status;
        }
    }
    return DECODED;
}

static Status read_row(Table *table, Span record, const uint8_t *readable) {
    Field field;
    Status status = DECODED;
    while (status == DECODED && record.at < record.end) {
        if (!read_field(&record, &field)) return MALFORMED;
        if (field.tag == TAG(1, WIRE_BYTES)) {
            status = read_map(table, field.body, readable, false);
        } else if (field.tag == TAG(2, WIRE_BYTES) && (table->has_lists || table->closed)) {
            status = read_map(table, field.body, readable, true);
            /* In an Example, field 2 is unknown and may hold anything. */
            if (status == MALFORMED && !table->has_lists) status = DECODED;
        }
    }
    return status == DECODED ? end_row(table) : status;
}

void index_columns(Table *table) {
    for (Column *column = table->columns; column < table->columns + table->column_count; column++) {
        column->name_hash = hash_name(column->name, column->name.end);
        expect_numbers(column);
        column->follower = table->latest = column;
        column->feature.checksum = &table->checksum;
        *find_slot(table, column->name, column->name_hash, column->is_list) = column;
        table->has_lists |= column->is_list;
    }
}

/* The checksum is compared last, so that long runs of floats are summed as they are copied. */
Status add_row(Table *table, Span record, const uint8_t *readable, bool verified) {
    table->checksum = start_checksum(record);
    Status status = read_row(table, record, readable);
    if (verified || LIKELY(finish_checksum(table->checksum) == load32(record.end))) return status;
    table->at_fault = NULL;
    return BAD_CHECKSUM;
}
