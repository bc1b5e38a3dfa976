//! The task that widens a group of the left factor's rows, which stays in cache while it meets each panel.

use bytemuck::{Pod, Zeroable};
use flashcore_runtime::cpu::{Scratch, Simd, WithSimd, Word};

use super::epilogue::{BUFFERS, Destination, MAX_LINE, store};
use super::methods::{Method, Terms, Upcoming};
use super::pack::{job_size, output_place, pack_left};
use super::tiled::{Piece, Task};

pub(super) struct Multiply<'a>(pub Task<'a>, pub Method);

/// A piece whose values have been widened and whose lines have been listed.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Widened {
    rows: usize,
    terms: usize,
    pitch: usize,
}

/// Pieces that lie one below another in the output. Storing them together spares short ones most of their overhead.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Stack {
    pieces: usize,
    corner: [usize; 4],
    size: [usize; 2],
}

impl Stack {
    #[inline(always)]
    fn takes(&self, next: &Self) -> bool {
        let [batch, plane, row, column] = self.corner;
        next.corner == [batch, plane, row + self.size[0], column] && self.size[0] + next.size[0] <= MAX_LINE
    }
}

/// The distance between widened rows. Rows a multiple of 4 KiB apart would fight over the same sets of L1.
fn pitch(terms: usize) -> usize {
    if terms.is_multiple_of(256) { terms + 16 } else { terms }
}

impl WithSimd for Multiply<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let (Self(task, method), band) = (&self, self.0.band);
        let (operands, product, width) = (band.operands, &band.operands.product, band.panels.width);
        let step_words = method.word().count(product.depth);
        let room = |piece: &Piece| pitch(task.schedule.jobs[piece.job as usize].steps().len() * step_words);
        let (line_count, floats, longest) = task.pieces.iter().fold((0, 0, 0), |(lines, floats, longest), piece| {
            (lines + room(piece), floats + piece.rows.len() * room(piece), room(piece).max(longest))
        });
        let mut scratch = Scratch::new(
            (floats + longest + MAX_LINE * (width + BUFFERS)) * size_of::<f32>()
                + line_count * size_of::<usize>()
                + task.pieces.len() * size_of::<(Widened, Stack)>(),
        );
        let mut arena = scratch.arena();
        let (values, lines) = (arena.take::<f32>(floats), arena.take::<usize>(line_count));
        let (pieces, stacks) = (arena.take::<Widened>(task.pieces.len()), arena.take::<Stack>(task.pieces.len()));
        let (sums, spare, buffers) =
            (arena.take::<f32>(MAX_LINE * width), arena.take::<f32>(longest), arena.take(BUFFERS));
        buffers.fill([0.0; MAX_LINE]);

        let (mut value_at, mut line_at, mut stack_count, mut least_term) = (0, 0, 0, f32::MAX);
        for (piece, widened) in task.pieces.iter().zip(&mut *pieces) {
            let job = &task.schedule.jobs[piece.job as usize];
            let (rows, steps, pitch) = (piece.rows_in(product, job), &task.schedule.steps[job.steps()], room(piece));
            let terms = band.panels.list_lines(product, job, steps, &mut lines[line_at..]);
            *widened = Widened { rows: rows.len(), terms, pitch };
            let corner = output_place(product, band.batch, job, [rows.start, 0]);
            let alone = Stack { pieces: 1, corner, size: [rows.len(), job_size(product, job)[1]] };
            match stacks[..stack_count].last_mut().filter(|stack| stack.takes(&alone)) {
                Some(stack) => (stack.pieces, stack.size[0]) = (stack.pieces + 1, stack.size[0] + rows.len()),
                None => (stacks[stack_count], stack_count) = (alone, stack_count + 1),
            }
            // SAFETY: the schedule was made from the patterns that the operands have.
            unsafe { pack_left(band, job, steps, rows, &mut values[value_at..], pitch) };
            if method.word() == Word::Pair {
                for row in 0..widened.rows {
                    least_term = least_term.min(Word::Pair.least_term(&values[value_at + row * pitch..][..terms]));
                }
            }
            (value_at, line_at) = (value_at + widened.rows * pitch, line_at + terms);
        }

        let (in_runs, least_product) = (band.panels.lines_come_in_runs(product), least_term * task.least_term);
        for at in task.panels.clone() {
            let (panel_floats, first_column) = (band.panels.lines() * width, (band.range.start + at) * width);
            let (panel, mut index, mut value_at, mut line_at) =
                (&task.packed[at * panel_floats..][..panel_floats], 0, 0, 0);
            for &Stack { pieces: count, mut corner, size } in &stacks[..stack_count] {
                let columns = size[1].saturating_sub(first_column).min(width);
                corner[3] += first_column;
                let (out, mut row) = (Destination::new(&operands.out, corner, columns), 0);
                for &Widened { rows, terms, pitch } in &pieces[index..][..count] {
                    index += 1;
                    let next = match pieces.get(index) {
                        Some(next) => {
                            Upcoming { panel: panel.as_ptr(), lines: &lines[line_at + terms..][..next.terms] }
                        }
                        None => Upcoming { panel: panel.as_ptr_range().end, lines: &lines[..pieces[0].terms] },
                    };
                    if rows > 0 && columns > 0 {
                        let (values, lines) = (&values[value_at..], &lines[line_at..][..terms]);
                        let terms =
                            Terms { rows, values, pitch, lines, in_runs, least_product, next, out: out.below(row) };
                        // SAFETY: the lines were listed for these panels.
                        unsafe { method.run(simd, &terms, panel, [width, columns], &mut sums[row * width..], spare) };
                    }
                    (value_at, line_at, row) = (value_at + rows * pitch, line_at + terms, row + rows);
                }
                if row > 0 && columns > 0 {
                    // SAFETY: no other task has this part of the output.
                    unsafe { store(simd, operands, corner, [row, columns], sums, width, buffers) };
                }
            }
        }
    }
}
