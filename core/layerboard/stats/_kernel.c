/* The host kernel: reference.py's results, from arrays read in place with the GIL released.
 *
 * This file is the face it shows to Python. Its one caller is plan.py, whose plans it trusts. */

#define Py_LIMITED_API 0x030A0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "_row.h"

/* ---- One copy of the work for each instruction set ---- */

typedef struct {
    const char *name;
    int (*supported)(void);
    int (*measure)(Values, const Plan *, const Units *, const Range *, Row *);
    void (*subtract)(Values, size_t, const char *, double *);
} InstructionSet;

#define DEFINE_SET(name, target, test)                                                          \
    static int name##_supported(void) { return test; }                                          \
    target static int name##_measure(Values values, const Plan *plan, const Units *units,       \
                                     const Range *body, Row *row) {                             \
        return measure_row(values, plan, units, body, row);                                     \
    }                                                                                           \
    target static void name##_subtract(Values weight, size_t stride, const char *kept,          \
                                       double *change) {                                        \
        BY_FORMAT(subtract_sample, weight, stride, kept, change);                               \
    }
#define SET(name) {#name, name##_supported, name##_measure, name##_subtract}

DEFINE_SET(baseline, , 1)
#if defined(__GNUC__) && defined(__x86_64__)
#define HAS __builtin_cpu_supports
DEFINE_SET(avx2, __attribute__((target("avx2"))), HAS("avx2"))
DEFINE_SET(avx512, __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl"))),
           HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))
static const InstructionSet BEST_FIRST[] = {SET(avx512), SET(avx2), SET(baseline)};
#else
static const InstructionSet BEST_FIRST[] = {SET(baseline)};
#endif

static const InstructionSet *in_use;

/* Takes the best set that this processor has, no better than the one named. */
static void choose_set(const char *name) {
    const InstructionSet *each = BEST_FIRST, *last = each + sizeof BEST_FIRST / sizeof *each - 1;
    while (name && each < last && strcmp(each->name, name)) each++;
    while (!each->supported()) each++;
    in_use = each;
}

/* ---- Arguments ---- */

/* NumPy's documented `__array_struct__`: the buffer protocol joins the stable ABI only in 3.11. */
typedef struct {
    int two, dimensions;
    char kind;
    int item_size, flags;
    Py_intptr_t *shape, *strides;
    void *data;
} ArrayStruct;

static PyObject *array_struct_name;

/* A source is a contiguous NumPy array, or the address of such values. */
static const char *data_of(PyObject *source) {
    if (PyLong_CheckExact(source)) return PyLong_AsVoidPtr(source);
    PyObject *capsule = PyObject_GetAttr(source, array_struct_name);
    const ArrayStruct *view = capsule ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    const char *data = view ? view->data : NULL;
    Py_XDECREF(capsule);
    return data;
}

/* Every call begins with a source and a plan. Returns NULL with an exception set. */
static const Plan *open_values(PyObject *const *args, Py_ssize_t given, Py_ssize_t expected,
                               Values *values) {
    char *bytes;
    Py_ssize_t length;
    if (given != expected)
        return (void *)PyErr_Format(PyExc_TypeError, "expected %zd arguments", expected);
    if (PyBytes_AsStringAndSize(args[1], &bytes, &length) < 0) return NULL;
    if (length != sizeof(Plan)) return (void *)PyErr_Format(PyExc_ValueError, "not a plan");
    const Plan *plan = (const void *)bytes;
    *values = (Values){data_of(args[0]), (size_t)plan->size, (Format)plan->format};
    if (!values->data && !PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "a null address");
    return values->data ? plan : NULL;
}

static int is_aligned(Values values) {
    return (uintptr_t)values.data % width_of(values.format) == 0;
}

static size_t sample_size(const Plan *plan) {
    return (size_t)((plan->size + plan->stride - 1) / plan->stride);
}

/* Vectors that straddle two cache lines are slow to store. */
static double *on_cache_line(char *room) {
    return (void *)(room + (0 - (uintptr_t)room) % CACHE_LINE);
}

/* For a small array, handing the GIL to another thread would cost more than the work. */
static PyThreadState *release_for(Values values) {
    return values.size >= 1 << 15 ? PyEval_SaveThread() : NULL;
}

static void reacquire(PyThreadState *thread) {
    if (thread) PyEval_RestoreThread(thread);
}

/* ---- Functions ---- */

static PyObject *measure(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Values values;
    Range body;
    Row row;
    const Plan *plan = open_values(args, given, 3, &values);
    if (!plan) return NULL;
    if (!is_aligned(values)) Py_RETURN_NONE;
    int has_body = args[2] != Py_None;
    if (has_body && !PyArg_ParseTuple(args[2], "dd", &body.low, &body.high)) return NULL;

    size_t count = (size_t)plan->units, unit_bytes = 2 * count * sizeof(double);
    char *room = PyMem_Malloc(unit_bytes + CACHE_LINE);
    if (!room) return PyErr_NoMemory();
    double *peak = on_cache_line(room);
    Units units = {count, (size_t)plan->run, peak, peak + count};
    for (size_t unit = 0; unit < count; unit++) units.peak[unit] = -INFINITY, units.total[unit] = 0;

    PyThreadState *thread = release_for(values);
    int done = in_use->measure(values, plan, count ? &units : NULL, has_body ? &body : NULL, &row);
    reacquire(thread);

    for (size_t unit = 0; unit < count; unit++) units.total[unit] /= (double)(values.size / count);
    const char *described = count && !row.nan && !row.inf ? (const char *)peak : NULL;
    PyObject *result = done ? Py_BuildValue("y#y#", (const char *)&row, (Py_ssize_t)sizeof row,
                                            described, (Py_ssize_t)unit_bytes)
                            : Py_NewRef(Py_None);
    PyMem_Free(room);
    return result;
}

static PyObject *keep(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Values weight;
    const Plan *plan = open_values(args, given, 2, &weight);
    if (!plan) return NULL;
    Py_ssize_t length = (Py_ssize_t)(sample_size(plan) * width_of(weight.format));
    if (plan->stride == 1) return PyBytes_FromStringAndSize(weight.data, length);
    PyObject *kept = PyBytes_FromStringAndSize(NULL, length);
    if (!kept) return NULL;
    char *room = PyBytes_AsString(kept);
    PyThreadState *thread = release_for(weight);
    BY_FORMAT(copy_sample, weight, (size_t)plan->stride, room);
    reacquire(thread);
    return kept;
}

static PyObject *change(PyObject *module, PyObject *const *args, Py_ssize_t given) {
    Values weight;
    Row row;
    char *kept;
    Py_ssize_t length;
    const Plan *plan = open_values(args, given, 3, &weight);
    if (!plan || PyBytes_AsStringAndSize(args[2], &kept, &length) < 0) return NULL;
    size_t size = sample_size(plan);
    if (!is_aligned(weight) || (size_t)length != size * width_of(weight.format)) Py_RETURN_NONE;
    char *room = PyMem_Malloc(size * sizeof(double) + CACHE_LINE);
    if (!room) return PyErr_NoMemory();
    double *update = on_cache_line(room);

    PyThreadState *thread = release_for(weight);
    in_use->subtract(weight, (size_t)plan->stride, kept, update);
    Values moved = {(const char *)update, size, FLOAT64};
    int done = in_use->measure(moved, plan, NULL, NULL, &row);
    reacquire(thread);

    PyMem_Free(room);
    return done ? PyBytes_FromStringAndSize((const char *)&row, sizeof row) : Py_NewRef(Py_None);
}

static PyObject *instruction_set(PyObject *module, PyObject *args) {
    const char *name = NULL;
    if (!PyArg_ParseTuple(args, "|s", &name)) return NULL;
    if (name) choose_set(name);
    return PyUnicode_FromString(in_use->name);
}

#define FAST(function) (PyCFunction)(void (*)(void))function, METH_FASTCALL

static PyMethodDef METHODS[] = {
    {"measure", FAST(measure), "measure(source, plan, body) -> (row, units), or None to decline"},
    {"keep", FAST(keep), "keep(source, plan) -> the bytes of the update sample"},
    {"change", FAST(change), "change(source, plan, kept) -> row, or None to decline"},
    {"instruction_set", instruction_set, METH_VARARGS,
     "instruction_set([name]) -> the set in use, after stepping down to `name` if it is given"},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_size = -1,
                                    .m_methods = METHODS};

PyMODINIT_FUNC PyInit__kernel(void) {
    choose_set(NULL);
    array_struct_name = PyUnicode_InternFromString("__array_struct__");
    return array_struct_name ? PyModule_Create(&MODULE) : NULL;
}
