//! The host's side of an engine: which requests run in a step, and which pages they own.

pub const PAGE_SIZE: usize = 16;
pub const PAGES: usize = 64;
/// The sizes that the graph is captured for.
pub const MAX_SEQUENCES: usize = 4;
pub const MAX_TOKENS: usize = 48;
pub const MAX_PAGES: usize = 12;

/// A sequence that is being generated.
#[derive(Clone)]
pub struct Request {
    pub name: String,
    /// Its prompt, and what it has generated.
    pub tokens: Vec<u32>,
    /// It ends with this many.
    pub length: usize,
    /// Those whose keys are in the cache.
    cached: usize,
    pages: Vec<usize>,
}

impl Request {
    pub fn new(name: &str, prompt: Vec<u32>, length: usize) -> Self {
        Self { name: name.into(), tokens: prompt, length, cached: 0, pages: Vec::new() }
    }
}

/// One step's tables. They always have the same sizes: an unused sequence has no tokens and no keys.
pub struct Step {
    /// Those of all sequences, one after another.
    pub tokens: Vec<u32>,
    pub token_starts: [i32; MAX_SEQUENCES + 1],
    /// They count this step's tokens.
    pub lengths: [i32; MAX_SEQUENCES],
    pub page_table: [[i32; MAX_PAGES]; MAX_SEQUENCES],
    pub page_copies: [[i32; 2]; MAX_SEQUENCES],
}

pub struct Scheduler {
    pub running: Vec<Request>,
    /// How many sequences have each page.
    owners: [usize; PAGES],
}

impl Scheduler {
    pub fn new() -> Self {
        Self { running: Vec::new(), owners: [0; PAGES] }
    }

    pub fn has_room(&self) -> bool {
        self.running.len() < MAX_SEQUENCES
    }

    /// The copy shares all pages, and goes next to its parent so that attention reads those once.
    pub fn fork(&mut self, parent: usize, name: &str, next_token: u32) {
        let mut child = Request { name: name.into(), ..self.running[parent].clone() };
        child.tokens.truncate(child.cached);
        child.tokens.push(next_token);
        for &page in &child.pages {
            self.owners[page] += 1;
        }
        self.running.insert(parent + 1, child);
    }

    /// Gives each sequence as many of its waiting tokens as fit, and pages to hold them.
    pub fn next_step(&mut self) -> Step {
        let mut step = Step {
            tokens: Vec::new(),
            token_starts: [0; _],
            lengths: [0; _],
            page_table: [[0; _]; _],
            page_copies: [[-1; 2]; _],
        };
        let sequences = self.running.len();
        for (slot, request) in self.running.iter_mut().enumerate() {
            // Each later sequence gets at least one token.
            let room = MAX_TOKENS - step.tokens.len() - (sequences - 1 - slot);
            let end = request.tokens.len().min(request.cached + room);
            // A shared page is copied before it is written.
            if let Some(page) = request.pages.get_mut(request.cached / PAGE_SIZE)
                && self.owners[*page] > 1
            {
                let copy = take_page(&mut self.owners);
                step.page_copies[slot] = [*page as i32, copy as i32];
                self.owners[std::mem::replace(page, copy)] -= 1;
            }
            request.pages.resize_with(end.div_ceil(PAGE_SIZE), || take_page(&mut self.owners));

            step.tokens.extend(&request.tokens[request.cached..end]);
            request.cached = end;
            step.token_starts[slot + 1..].fill(step.tokens.len() as i32);
            step.lengths[slot] = end as i32;
            for (entry, &page) in step.page_table[slot].iter_mut().zip(&request.pages) {
                *entry = page as i32;
            }
        }
        step
    }

    /// Gives each sequence that has read all of its tokens the next, from the row of its last one. Returns those that end.
    pub fn finish_step(&mut self, step: &Step, sample: impl Fn(usize) -> u32) -> Vec<Request> {
        for (slot, request) in self.running.iter_mut().enumerate() {
            if request.cached == request.tokens.len() {
                request.tokens.push(sample(step.token_starts[slot + 1] as usize - 1));
            }
        }
        let ended: Vec<Request> =
            self.running.extract_if(.., |request| request.tokens.len() >= request.length).collect();
        for &page in ended.iter().flat_map(|request| &request.pages) {
            self.owners[page] -= 1;
        }
        ended
    }
}

fn take_page(owners: &mut [usize]) -> usize {
    let page = owners.iter().position(|&count| count == 0).expect("there are more pages than the sequences can fill");
    owners[page] = 1;
    page
}
