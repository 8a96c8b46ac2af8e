// Any convolution as matrix products (see product.h) on one core.
//
// Outputs are summed in squares of `block`. For block_k steps at a time, both sides are packed as float32, and a tile
// of `vectors` vectors by `columns` columns is summed in registers. Packing reads a whole vector at once where its
// elements are neighbours in memory, and masks those that lie in the padding.
#include "vectors.h"
#include "windows.h"

#define LONG LONG_SIDE
#define SHORT OTHER(LONG_SIDE)
#define PANELS (block / (vectors * LANES))
#define BLOCK_ROWS (PANELS * vectors * LANES)
#define BLOCK_COLUMNS (block / columns * columns)

typedef struct {
  Floats panels[PANELS][block_k][vectors];
  Floats lines[BLOCK_COLUMNS][block_k / LANES];
  Floats sums[BLOCK_COLUMNS][PANELS * vectors];
} Workspace;

typedef struct {
  Index first;
  int count;
} Range;

// A Part for each lane. Lanes past the end of a range repeat its last element.
typedef struct {
  Words offset, row, column;
  int adjacent;
} Lanes;

enum Term { OUTER, INNER, OUT };

INLINE void find_lanes(Lanes* found, Product p, int side, enum Term term, Range range, int count) {
  for (int v = 0; v < count; v++) {
    found[v].adjacent = 1;
#pragma GCC unroll 1
    for (int lane = 0; lane < LANES; lane++) {
      const Index number = range.first + LESSER(v * LANES + lane, range.count - 1);
      Part part = term == INNER ? inner_part(p, side, number) : outer_part(p, side, number);
      if (term == OUT) part.offset = out_offset(p, side, number);
      found[v].offset[lane] = part.offset, found[v].row[lane] = part.row, found[v].column[lane] = part.column;
      found[v].adjacent &= part.offset == found[v].offset[0] + lane;
    }
  }
}

INLINE Floats gather(const Element* tensor, int side, const Lanes* lanes, Part part) {
  const unsigned height = HEIGHT_OF(side), width = WIDTH_OF(side);
  Words inside = ~(Words){0}, bits = {0};
  if (side == WINDOWED && CLIPPED)
    inside = (Words)((lanes->row + part.row < height) & (lanes->column + part.column < width));
  const Index start = lanes->offset[0] + part.offset;
  if (lanes->adjacent && (uint64_t)start + LANES <= SIZE_OF(side)) {
    bits = __builtin_convertvector(*(const Elements*)(tensor + start), Words);
  } else {
    const Words offset = (lanes->offset + part.offset) & inside;
#pragma GCC unroll 16
    for (int lane = 0; lane < LANES; lane++) bits[lane] = tensor[offset[lane]];
  }
  return widen(bits & inside);
}

static void pack_panels(Workspace* w, const Element* tensor, Product p, const Lanes* rows, int panels, Range steps) {
  for (int l = 0; l < steps.count; l++) {
    const Part inner = inner_part(p, LONG, steps.first + l);
    for (int panel = 0; panel < panels; panel++)
#pragma GCC unroll 1
      for (int v = 0; v < vectors; v++)
        w->panels[panel][l][v] = gather(tensor, LONG, &rows[panel * vectors + v], inner);
  }
}

static void pack_lines(Workspace* w, const Element* tensor, Product p, Range across, Range steps) {
  Lanes inner[block_k / LANES];
  const int count = CEIL_DIV(steps.count, LANES);
  find_lanes(inner, p, SHORT, INNER, steps, count);
  for (int j = 0; j < CEIL_DIV(across.count, columns) * columns; j++) {
    const Part outer = outer_part(p, SHORT, across.first + LESSER(j, across.count - 1));
#pragma GCC unroll 1
    for (int v = 0; v < count; v++) w->lines[j][v] = gather(tensor, SHORT, &inner[v], outer);
  }
}

// Sets or adds to one tile of sums.
__attribute__((noinline)) static void multiply(Workspace* w, int panel, int column, int depth, int add) {
  Floats tile[columns][vectors] = {0};
  const float* lines = (const float*)w->lines[column];
#pragma GCC unroll 1
  for (int l = 0; l < depth; l++)
#pragma GCC unroll 8
    for (int j = 0; j < columns; j++)
#pragma GCC unroll 4
      for (int v = 0; v < vectors; v++) tile[j][v] += w->panels[panel][l][v] * lines[j * block_k + l];
#pragma GCC unroll 8
  for (int j = 0; j < columns; j++)
#pragma GCC unroll 4
    for (int v = 0; v < vectors; v++) {
      Floats* sum = &w->sums[column + j][panel * vectors + v];
      *sum = add ? *sum + tile[j][v] : tile[j][v];
    }
}

static void write_sums(Element* out, const Workspace* w, Product p, Range along, Range across) {
  Lanes rows[PANELS * vectors];
  const int count = CEIL_DIV(along.count, LANES);
  find_lanes(rows, p, LONG, OUT, along, count);
  for (int j = 0; j < across.count; j++) {
    Element* line = out + out_offset(p, SHORT, across.first + j);
#pragma GCC unroll 1
    for (int v = 0; v < count; v++) {
      const Words bits = narrow(w->sums[j][v]);
      if (rows[v].adjacent)
        *(Elements*)(line + rows[v].offset[0]) = __builtin_convertvector(bits, Elements);
      else
        for (int lane = 0; lane < LANES; lane++) line[rows[v].offset[lane]] = bits[lane];
    }
  }
}

INLINE Range range_from(Index first, Index most, Index end) { return (Range){first, LESSER(most, end - first)}; }

static void sum_block(Workspace* w, const Element* first, const Element* second, Product p, Range along, Range across) {
  Lanes rows[PANELS * vectors];
  const int panels = CEIL_DIV(along.count, vectors * LANES);
  find_lanes(rows, p, LONG, OUTER, along, panels * vectors);
  Index l = 0;
  do {  // also with no steps at all: a phase that no tap meets is all zeros
    const Range steps = range_from(l, block_k, depth_of(p));
    pack_panels(w, INPUT(LONG, first, second), p, rows, panels, steps);
    pack_lines(w, INPUT(SHORT, first, second), p, across, steps);
    for (int column = 0; column < across.count; column += columns)
      for (int panel = 0; panel < panels; panel++) multiply(w, panel, column, steps.count, l > 0);
  } while ((l += block_k) < depth_of(p));
}

void conv(Element* out, const Element* first, const Element* second, void* workspace) {
  for (unsigned number = 0; number < PRODUCTS; number++) {
    const Product p = product_at(number);
    for (Index i = 0; i < extent_of(p, LONG); i += BLOCK_ROWS)
      for (Index j = 0; j < extent_of(p, SHORT); j += BLOCK_COLUMNS) {
        const Range along = range_from(i, BLOCK_ROWS, extent_of(p, LONG));
        const Range across = range_from(j, BLOCK_COLUMNS, extent_of(p, SHORT));
        sum_block(workspace, first, second, p, along, across);
        write_sums(out, workspace, p, along, across);
      }
  }
}
