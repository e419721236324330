/* Examples and SequenceExamples, decoded record by record onto the end of one array a feature. */
#ifndef FERRY_COLUMNS_H
#define FERRY_COLUMNS_H

#include "feature.h"

#define ANY_SIZE SIZE_MAX

typedef struct {
    Status status;
    Kind found;
    size_t count;
} Misfit;

/* A cell is one Feature: a record's, or that of one step of a feature list. */
typedef struct Column {
    Feature feature;
    Span name;
    uint64_t name_hash;
    struct Column *follower; /* the column of the entry that last came after this one's */
    uint32_t opening;        /* These four tell an entry of one number at a glance. */
    uint64_t name_end, name_end_bits;
    const struct NumberLayout *layouts;
    size_t cell_size; /* bytes of values in every cell, or ANY_SIZE */
    bool is_list;
    Span fallback;    /* a serialized Feature for a cell that has none; empty if it is required */
    Vector cell_ends; /* for ANY_SIZE: int64 count of values after each cell */
    Vector row_ends;  /* for lists: int64 count of cells after each record */
    size_t cells, cells_before_row, size_before_row; /* for lists */
    Misfit misfit;
    bool tagged;  /* for ANY_SIZE: a cell of another kind is no fault, and has no values */
    Vector kinds; /* if tagged: the Kind found in each cell, a byte each */
} Column;

typedef struct {
    Column *columns;
    size_t column_count;
    Column **slots; /* a zeroed hash table of 2**slot_bits entries, more than there are columns */
    int slot_bits;
    Column *latest;
    Checksum checksum; /* of the present record */
    bool has_lists;
    bool closed;       /* whether a feature without a column is a fault */
    Column *at_fault;  /* after MISSING, WRONG_KIND or WRONG_COUNT */
    Span unexpected;   /* after UNEXPECTED: the name */
} Table;

/* Call once the columns are filled in. */
void index_columns(Table *table);

/* Memory up to `readable`, at or after the record's end, may be loaded. After a fault the table takes no more rows,
   and columns may hold a part of the faulty one. Unless it is `verified`, the record is checked against the checksum
   that follows it. */
Status add_row(Table *table, Span record, const uint8_t *readable, bool verified);

#endif
