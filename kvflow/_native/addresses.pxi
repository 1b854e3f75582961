# Transfers that name raw addresses, for the drop-in layers.

cdef struct MapEntry:
    uint64_t start
    uint64_t end
    uint64_t reach  # The highest end among this entry and those before it.


cdef struct AddressPiece:
    uint64_t dst
    uint64_t src
    uint64_t nbytes
    uint64_t own_offset
    int64_t own_tensor  # -1 in a region.


class UnequalListsError(InvalidArgumentError):
    """Lists that pair up item by item differ in length."""


class OutsideRegionsError(InvalidArgumentError, NotFoundError):
    """A piece lies in none of the peer's regions."""


cdef vector[vector[uint64_t]] read_address_lists(tuple lists) except *:
    cdef vector[vector[uint64_t]] found
    for values in lists:
        if isinstance(values, (str, bytes, bytearray)):
            raise TypeError(f"expected a list of addresses or lengths, not {type(values).__name__}")
        found.resize(found.size() + 1)
        try:
            for value in values:
                found.back().push_back(value if type(value) is int else PyNumber_Index(value))
        except OverflowError:
            raise TypeError("addresses and lengths are integers from 0 to 2**64 - 1") from None
    for i in range(found.size()):
        if found[i].size() != found[0].size():
            raise UnequalListsError(f"the lists differ in length: {[len(values) for values in lists]}")
    return found


def address_lists(*lists):
    return read_address_lists(lists)


@cython.final
cdef class AddressMap:
    cdef vector[MapEntry] entries  # In order of start.
    cdef readonly list values

    def __cinit__(self):
        self.values = []

    def add(self, uint64_t address, uint64_t nbytes, value):
        cdef size_t i = self.count_up_to(address)
        self.entries.insert(self.entries.begin() + i, MapEntry(address, address + nbytes, 0))
        self.values.insert(i, value)
        self.update_reach(i)

    def pop(self, uint64_t address):
        cdef list popped = []
        cdef size_t i
        while (i := self.count_up_to(address)) and self.entries[i - 1].start == address:
            self.entries.erase(self.entries.begin() + i - 1)
            self.update_reach(i - 1)
            popped.append(self.values.pop(i - 1))
        return popped

    def get(self, uint64_t address, uint64_t nbytes):
        cdef Py_ssize_t i = self.find(address, nbytes)
        return None if i < 0 else self.values[i]

    cpdef bint overlaps(self, uint64_t address, uint64_t nbytes):
        cdef size_t i = self.count_up_to(address + nbytes - 1)
        return i and self.entries[i - 1].reach > address

    cdef Py_ssize_t find(self, uint64_t address, uint64_t nbytes) noexcept:
        """The index of an entry that holds all of these bytes, or -1."""
        cdef Py_ssize_t i = <Py_ssize_t>self.count_up_to(address) - 1
        cdef uint64_t end = address + nbytes
        if i < 0 or end < address or self.entries[i].reach < end:
            return -1
        while self.entries[i].end < end:
            i -= 1
        return i

    cdef size_t count_up_to(self, uint64_t address) noexcept:
        """How many entries start at or before `address`."""
        cdef size_t low = 0, high = self.entries.size(), middle
        while low < high:
            middle = (low + high) // 2
            if self.entries[middle].start <= address:
                low = middle + 1
            else:
                high = middle
        return low

    cdef void update_reach(self, size_t first) noexcept:
        cdef uint64_t reach = self.entries[first - 1].reach if first else 0
        cdef size_t i
        for i in range(first, self.entries.size()):
            reach = max(reach, self.entries[i].end)
            if self.entries[i].reach == reach:
                break
            self.entries[i].reach = reach


cdef bint lands_before(const AddressPiece& a, const AddressPiece& b) noexcept nogil:
    return a.dst < b.dst


@cython.final
cdef class AddressBatch:
    cdef vector[AddressPiece] pieces  # In order of destination. None is empty.
    cdef readonly bint write
    cdef readonly double nbytes
    cdef readonly list own_regions

    def __cinit__(self, ours, theirs, lengths, bint write):
        cdef vector[vector[uint64_t]] lists = read_address_lists((ours, theirs, lengths))
        cdef size_t i
        for i in range(lists[2].size()):
            if lists[2][i] >> 63:
                raise InvalidArgumentError("a length is out of range")
            if lists[2][i]:
                self.pieces.push_back(AddressPiece(lists[write][i], lists[not write][i], lists[2][i], 0, -1))
                self.nbytes += lists[2][i]
        sort(self.pieces.begin(), self.pieces.end(), lands_before)
        self.write, self.own_regions = write, [None] * <Py_ssize_t>self.pieces.size()

    def locate_own(self, AddressMap regions not None):
        cdef list missing = []
        cdef uint64_t address, nbytes
        cdef Py_ssize_t i, found
        for i in range(len(self.own_regions)):
            address, nbytes = self.pieces[i].src if self.write else self.pieces[i].dst, self.pieces[i].nbytes
            if (found := regions.find(address, nbytes)) >= 0:
                self.pieces[i].own_offset = address - regions.entries[found].start
                self.own_regions[i] = regions.values[found]
            elif regions.overlaps(address, 1):
                raise InvalidArgumentError(f"{nbytes} bytes at {address:#x} run past their registration")
            elif (address | (address + nbytes)) >> 63:
                raise InvalidArgumentError("an address or a length is out of range")
            elif not address:
                raise InvalidArgumentError(f"{nbytes} bytes at 0x0 cannot be memory")
            else:
                missing.append((i, address, nbytes, self.pieces[i].dst if self.write else self.pieces[i].src))
        return missing

    def place_own(self, handle, places):
        cdef size_t i
        for i, tensor, offset in places:
            self.own_regions[i] = handle
            self.pieces[i].own_tensor, self.pieces[i].own_offset = tensor, offset

    def first_outside(self, AddressMap theirs not None):
        for piece in self.pieces:
            if theirs.find(piece.dst if self.write else piece.src, piece.nbytes) < 0:
                return piece.dst if self.write else piece.src, piece.nbytes

    def check_sides_apart(self):
        cdef AddressMap written = AddressMap()
        for piece in self.pieces:
            if piece.src != piece.dst:
                written.add(piece.dst, piece.nbytes, None)
        for piece in self.pieces:
            if piece.src != piece.dst and written.overlaps(piece.src, piece.nbytes):
                raise InvalidArgumentError("the source and the destination overlap in memory")

    def plans(self, AddressMap theirs not None, peer):
        cdef dict by_regions = {}
        cdef AddressPiece piece, last = AddressPiece(0, 0, 0, 0, -1)
        cdef Plan own_plan = None, their_plan = None
        cdef uint64_t address, offset
        cdef Py_ssize_t i, found
        cdef list in_tensors = None
        own = their = None
        for i in range(len(self.own_regions)):
            piece = self.pieces[i]
            if piece.dst == last.dst and piece.src == last.src and piece.nbytes == last.nbytes:
                continue  # The originals take a piece that is named twice, as a padding block is.
            if piece.dst - last.dst < last.nbytes:
                raise InvalidArgumentError("some pieces overlap in the destination")
            last, address = piece, piece.dst if self.write else piece.src
            if (found := theirs.find(address, piece.nbytes)) < 0:
                raise OutsideRegionsError(
                    f"peer {peer!r} has no registered region that holds all the {piece.nbytes} bytes at {address:#x}"
                )
            # Read before anything is allocated, since that may let another thread change the map.
            offset = address - theirs.entries[found].start
            if self.own_regions[i] is not own or theirs.values[found] is not their:
                own, their = self.own_regions[i], theirs.values[found]
                if (own, their) not in by_regions:
                    by_regions[own, their] = (own, Plan(), their, Plan()), []
                (_, own_plan, _, their_plan), in_tensors = by_regions[own, their]
            if piece.own_tensor < 0:
                add_span(own_plan, piece.own_offset, piece.nbytes, INT64_MAX, "region")
            else:
                in_tensors.append((piece.own_tensor, piece.own_offset, piece.nbytes, 0, 0, ()))
            add_span(their_plan, offset, piece.nbytes, INT64_MAX, "region")
        for ends, in_tensors in by_regions.values():
            if in_tensors:
                ends[1].add_each(Pattern(in_tensors, 1), bytes(4))
        return [ends if self.write else ends[2:] + ends[:2] for ends, _ in by_regions.values()]
