/* The host kernel: reference.py's results, from arrays read in place with the GIL released. */

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "_passes.h"

/* The layout of reading.ROW. */
typedef struct {
    double count, min, max, mean, std, norm, zeros, nan, inf, low, high, buckets[BUCKETS];
} Row;

/* ---- One copy of the passes for each instruction set ---- */

typedef struct {
    const char *name;
    int (*supported)(void);
    void (*survey)(const Values *, const Units *, int, Survey *);
    void (*count)(const Values *, double, double, int, double *);
} Passes;

#define DEFINE_PASSES(name, target, test)                                                        \
    static int name##_supported(void) { return test; }                                           \
    target static void name##_survey(const Values *v, const Units *u, int careful, Survey *s) {  \
        survey_pass(v, u, careful, s);                                                           \
    }                                                                                            \
    target static void name##_count(const Values *v, double lo, double hi, int careful, double *c) { \
        count_pass(v, lo, hi, careful, c);                                                       \
    }
#define PASSES(name) {#name, name##_supported, name##_survey, name##_count}

DEFINE_PASSES(baseline, , 1)
#if defined(__GNUC__) && defined(__x86_64__)
#define HAS __builtin_cpu_supports
DEFINE_PASSES(avx2, __attribute__((target("avx2"))), HAS("avx2"))
DEFINE_PASSES(avx512, __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))),
              HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))
static const Passes BEST_FIRST[] = {PASSES(avx512), PASSES(avx2), PASSES(baseline)};
#else
static const Passes BEST_FIRST[] = {PASSES(baseline)};
#endif

static const Passes *passes;

/* ---- The body of the distribution, as body.py defines it ---- */

enum { PROBE_SIZE = 64, TRIMMED_ONE_IN = 32, MOST_TRIMMED = PROBE_SIZE / TRIMMED_ONE_IN };

typedef struct {
    double low, high;
} Range;

static Range core_of(const Values *values) {
    /* Only the few smallest and largest values matter, so they alone are kept in order. */
    double least[MOST_TRIMMED + 1], most[MOST_TRIMMED + 1];
    size_t finite = 0;
    for (int rank = 0; rank <= MOST_TRIMMED; rank++) least[rank] = INFINITY, most[rank] = -INFINITY;
    for (size_t i = 0; i < fewer(PROBE_SIZE, values->size); i++) {
        double turns = (double)(i + 1) * 0.6180339887498949, value;
        double position = (turns - (int)turns) * (double)values->size;
        widen(values, values->size <= PROBE_SIZE ? i : (size_t)position, 1, &value);
        if (!isfinite(value)) continue;
        finite++;
        for (int rank = MOST_TRIMMED; rank > 0; rank--) {
            least[rank] = smaller(least[rank], larger(least[rank - 1], value));
            most[rank] = larger(most[rank], smaller(most[rank - 1], value));
        }
        least[0] = smaller(least[0], value), most[0] = larger(most[0], value);
    }
    size_t trimmed = finite > 4 ? (finite + TRIMMED_ONE_IN - 1) / TRIMMED_ONE_IN : 0;
    return finite ? (Range){least[trimmed], most[trimmed]} : (Range){0, 0};
}

static Range body_of(const Row *row, Range core) {
    Range body = {larger(row->min, row->mean - 4 * row->std),
                  smaller(row->max, row->mean + 4 * row->std)};
    double margin = 0.75 * (core.high - core.low);
    Range fence = {larger(row->min, core.low - margin), smaller(row->max, core.high + margin)};
    if (margin > 0 && body.high - body.low > 2 * (fence.high - fence.low)) return fence;
    return body.high > body.low ? body : (Range){row->min, row->max};
}

/* Returns 0 for float64s so large or small that their squares need the reference's scaling. */
static int measure_row(const Values *values, const Units *units, Row *row) {
    Range core = core_of(values);
    Survey survey = {.shift = (core.low + core.high) / 2};
    passes->survey(values, units, 0, &survey);
    int careful = !isfinite(survey.total);
    if (careful) passes->survey(values, units, 1, &survey);

    double finite = (double)values->size - survey.nan - survey.inf;
    *row = (Row){(double)values->size, NAN, NAN, NAN, NAN, 0, survey.zeros, survey.nan, survey.inf,
                 NAN, NAN, {0}};
    if (!finite) return 1;
    double magnitude = larger(-survey.least, survey.most);
    if (magnitude != 0 && (magnitude <= 1e-120 || magnitude >= 1e120)) return 0;
    if (survey.shift < survey.least || survey.shift > survey.most) {
        survey.shift = smaller(larger(survey.shift, survey.least), survey.most);
        passes->survey(values, units, 1, &survey); /* the probe met no finite value */
    }

    double offset = survey.total / finite;
    row->min = survey.least, row->max = survey.most;
    row->mean = smaller(larger(survey.shift + offset, row->min), row->max);
    row->std = sqrt(larger(survey.squares / finite - offset * offset, 0));
    row->norm = sqrt(finite) * hypot(row->mean, row->std);
    Range body = body_of(row, core);
    if (body.high - body.low < 1e-300) body = (Range){row->min, row->max};
    row->low = body.low, row->high = body.high;
    if (row->min == row->max) row->buckets[1] = finite;
    else passes->count(values, body.low, body.high, careful, row->buckets);
    return 1;
}

/* ---- Python ---- */

/* NumPy's documented `__array_struct__`: the buffer protocol joins the stable ABI only in 3.11. */
typedef struct {
    int two, dimensions;
    char kind;
    int item_size, flags;
    Py_intptr_t *shape, *strides;
    void *data;
} ArrayStruct;

enum { CONTIGUOUS_ALIGNED_NATIVE = 0x1 | 0x100 | 0x200 };
/* Below this size, handing the GIL to another thread would cost more than the work. */
enum { WORTH_RELEASING = 1 << 15 };

static PyObject *array_struct_name;

/* Returns 1 if the array can be read in place, 0 if not, and -1 with an exception set. */
static int open_values(PyObject *array, int format, Values *values) {
    PyObject *capsule = PyObject_GetAttr(array, array_struct_name);
    if (!capsule) return -1;
    const ArrayStruct *view = PyCapsule_GetPointer(capsule, NULL);
    int readable = !view ? -1
                         : format >= 0 && format < FORMATS &&
                               (size_t)view->item_size == WIDTHS[format] &&
                               (view->flags & CONTIGUOUS_ALIGNED_NATIVE) == CONTIGUOUS_ALIGNED_NATIVE;
    if (readable == 1) {
        *values = (Values){view->data, 1, (Format)format};
        for (int axis = 0; axis < view->dimensions; axis++) values->size *= (size_t)view->shape[axis];
    }
    Py_DECREF(capsule);
    return readable;
}

static PyObject *measure(PyObject *module, PyObject *args) {
    PyObject *array;
    int format, readable;
    Py_ssize_t count, run;
    Values values;
    if (!PyArg_ParseTuple(args, "Oinn", &array, &format, &count, &run)) return NULL;
    if ((readable = open_values(array, format, &values)) < 0) return NULL;
    if (!readable) Py_RETURN_NONE;
    if (count < 0 || (count && (run < 1 || (size_t)count > values.size)))
        return PyErr_Format(PyExc_ValueError, "the array cannot hold %zd units", count);

    double *unit_data = PyMem_Calloc(2 * (size_t)count, sizeof(double));
    if (!unit_data) return PyErr_NoMemory();
    Units units = {(size_t)count, (size_t)run, unit_data, unit_data + count};
    for (size_t unit = 0; unit < units.count; unit++) units.peak[unit] = -INFINITY;

    Row row;
    PyThreadState *thread = values.size >= WORTH_RELEASING ? PyEval_SaveThread() : NULL;
    int measured = measure_row(&values, &units, &row);
    if (thread) PyEval_RestoreThread(thread);

    for (size_t unit = 0; unit < units.count; unit++)
        units.total[unit] /= (double)(values.size / units.count);
    const char *unit_bytes = count && !row.nan && !row.inf ? (const char *)unit_data : NULL;
    PyObject *result = measured ? Py_BuildValue("y#y#", (const char *)&row, (Py_ssize_t)sizeof row,
                                                unit_bytes, 2 * count * (Py_ssize_t)sizeof(double))
                                : Py_NewRef(Py_None);
    PyMem_Free(unit_data);
    return result;
}

static PyObject *count(PyObject *module, PyObject *args) {
    PyObject *array;
    int format, readable;
    double low, high, counts[BUCKETS] = {0};
    Values values;
    if (!PyArg_ParseTuple(args, "Oidd", &array, &format, &low, &high)) return NULL;
    if ((readable = open_values(array, format, &values)) < 0) return NULL;
    if (!readable) Py_RETURN_NONE;
    Py_BEGIN_ALLOW_THREADS
    passes->count(&values, low, high, 1, counts);
    Py_END_ALLOW_THREADS
    return PyBytes_FromStringAndSize((const char *)counts, sizeof counts);
}

/* Takes the best set that this processor has, no better than the one named. */
static void choose_passes(const char *name) {
    const Passes *last = BEST_FIRST + sizeof BEST_FIRST / sizeof *BEST_FIRST - 1, *each = BEST_FIRST;
    while (name && each < last && strcmp(each->name, name)) each++;
    while (!each->supported()) each++;
    passes = each;
}

static PyObject *instruction_set(PyObject *module, PyObject *args) {
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "|s", &name)) return NULL;
    if (name) choose_passes(name);
    return PyUnicode_FromString(passes->name);
}

static PyMethodDef METHODS[] = {
    {"measure", measure, METH_VARARGS,
     "measure(array, format, units, run) -> (row, units), or None if NumPy must do it"},
    {"count", count, METH_VARARGS,
     "count(array, format, low, high) -> buckets, or None if NumPy must do it"},
    {"instruction_set", instruction_set, METH_VARARGS,
     "instruction_set([name]) -> the set in use, after stepping down to `name` if it is given"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_size = -1,
                                    .m_methods = METHODS};

PyMODINIT_FUNC PyInit__kernel(void) {
    choose_passes(NULL);
    array_struct_name = PyUnicode_InternFromString("__array_struct__");
    return array_struct_name ? PyModule_Create(&MODULE) : NULL;
}
