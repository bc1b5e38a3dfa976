//! A recursive-descent parser for the PTX that NVRTC, nvcc and Triton write.

use std::collections::HashMap;

use super::lexer::{Token, tokens};
use super::{Entry, Operand, Scope, Source, Statement, Variable, type_bytes};
use crate::fault::{Result, ensure, fault};

pub(crate) fn parse(text: &str) -> Result<Source> {
    let mut parser = Parser { tokens: tokens(text), next: 0, origin: Vec::new(), origins: HashMap::new() };
    parser.source().map_err(|fault| fault.at(format!("PTX line {}", parser.line())))
}

struct Parser<'a> {
    tokens: Vec<Token<'a>>,
    next: usize,
    origin: Vec<(i64, i64)>,
    /// The latest chain of calls at each file, line and column, which `inlined_at` refers back to.
    origins: HashMap<[i64; 3], Vec<(i64, i64)>>,
}

impl<'a> Parser<'a> {
    fn source(&mut self) -> Result<Source> {
        let mut source = Source::default();
        while self.next < self.tokens.len() {
            match self.advance()? {
                ".version" | ".address_size" | ".pragma" => self.skip_line(),
                ".visible" | ".extern" | ".weak" => {}
                ".target" => {
                    source.target = self.advance()?.into();
                    self.skip_line();
                }
                ".file" => {
                    source.files.insert(self.integer()?, self.advance()?.trim_matches('"').into());
                    self.skip_line();
                }
                ".section" => self.skip_past("}")?,
                // A use of either is refused when its instruction is decoded.
                ".func" | ".const" => self.skip_past(";")?,
                ".global" => source.globals.push(self.global()?),
                ".shared" => source.shared.push(self.declaration()?),
                ".entry" => source.entries.push(self.entry()?),
                other => return Err(fault!(InvalidPtx, "`{other}` is not implemented at module level")),
            }
        }
        Ok(source)
    }

    fn entry(&mut self) -> Result<Entry> {
        let mut entry = Entry { name: self.advance()?.into(), ..Entry::default() };
        self.expect("(")?;
        entry.parameters = self.list(")", |parser| parser.expect(".param").and_then(|()| parser.variable()))?;
        while !self.eat("{") {
            let (name, mut numbers) = (self.advance()?, Vec::new());
            while self.peek().starts_with(|c: char| c.is_ascii_digit()) {
                numbers.push(self.integer()? as u32);
                self.eat(",");
            }
            entry.directives.insert(name.into(), numbers);
        }
        self.scope(&mut entry, None)?;
        Ok(entry)
    }

    fn scope(&mut self, entry: &mut Entry, parent: Option<usize>) -> Result<()> {
        let scope = entry.scopes.len();
        entry.scopes.push(Scope { parent, ..Scope::default() });
        loop {
            match self.advance()? {
                "}" => return Ok(()),
                ";" => {}
                "{" => self.scope(entry, Some(scope))?,
                ".pragma" => self.skip_past(";")?,
                ".loc" => self.location()?,
                ".shared" => entry.shared.push(self.declaration()?),
                ".param" => drop(entry.scopes[scope].registers.insert(self.declaration()?.name, 8)),
                ".local" => entry.local.push(self.declaration()?),
                word if word.starts_with(".reg") => self.registers(&word[4..], &mut entry.scopes[scope])?,
                label if self.eat(":") => drop(entry.scopes[scope].labels.insert(label.into(), entry.statements.len())),
                first => {
                    let (guard, opcode) = match first {
                        "@" => (Some(self.operand()?), self.advance()?),
                        _ => (None, first),
                    };
                    let (line, origin) = (self.line(), self.origin.clone());
                    let operands = self.list(";", Self::operand)?;
                    entry.statements.push(Statement { guard, opcode: opcode.into(), operands, scope, line, origin });
                }
            }
        }
    }

    /// `attached` is the type when no space parts it from `.reg`.
    fn registers(&mut self, attached: &str, scope: &mut Scope) -> Result<()> {
        let kind = if attached.is_empty() { self.advance()? } else { attached };
        let bytes = type_bytes(kind.trim_start_matches('.'))
            .ok_or_else(|| fault!(InvalidPtx, "registers of type `{kind}` are not implemented"))?;
        self.list(";", |parser| {
            let name = parser.advance()?;
            if parser.eat("<") {
                scope.registers.extend((0..parser.integer()?).map(|number| (format!("{name}{number}"), bytes)));
                return parser.expect(">");
            }
            scope.registers.insert(name.into(), bytes);
            Ok(())
        })?;
        Ok(())
    }

    fn location(&mut self) -> Result<()> {
        let here = [self.integer()?, self.integer()?, self.integer()?];
        self.origin = vec![(here[0], here[1])];
        let line = self.line();
        while self.on_line(line) {
            if self.advance()? == "inlined_at" {
                let call = [self.integer()?, self.integer()?, self.integer()?];
                self.origin.extend(self.origins.get(&call).cloned().unwrap_or_else(|| vec![(call[0], call[1])]));
            }
        }
        self.origins.insert(here, self.origin.clone());
        Ok(())
    }

    fn global(&mut self) -> Result<(String, String)> {
        let name = self.variable()?.name;
        let bytes = if self.eat("=") && self.eat("{") { self.list("}", Self::integer)? } else { Vec::new() };
        self.skip_past(";")?;
        Ok((name, bytes.into_iter().take_while(|&byte| byte != 0).map(|byte| char::from(byte as u8)).collect()))
    }

    fn declaration(&mut self) -> Result<Variable> {
        let variable = self.variable()?;
        self.expect(";")?;
        Ok(variable)
    }

    fn variable(&mut self) -> Result<Variable> {
        let (mut element, mut align, mut pointer) = (1, 1, false);
        let name = loop {
            match self.advance()? {
                ".ptr" => pointer = true,
                // After `.ptr` the alignment is that of what is pointed at.
                ".align" if pointer => drop(self.integer()?),
                ".align" => align = self.integer()? as u32,
                word if word.starts_with('.') => element = type_bytes(&word[1..]).unwrap_or(element),
                name => break name.into(),
            }
        };
        let bytes = match self.eat("[") {
            true => self.list("]", Self::integer)?.first().map(|&count| count as u32 * element),
            false => Some(element),
        };
        Ok(Variable { name, align: align.max(element), bytes })
    }

    fn operand(&mut self) -> Result<Operand> {
        if self.peek().starts_with(|c: char| c == '-' || c.is_ascii_digit()) {
            return self.integer().map(Operand::Literal);
        }
        Ok(match self.advance()? {
            "{" => Operand::Vector(self.list("}", Self::operand)?),
            "(" => Operand::Vector(self.list(")", Self::operand)?),
            "[" => Operand::Address(self.list("]", Self::operand)?),
            "!" => Operand::Not(self.operand()?.into()),
            name if self.eat("|") => Operand::Pair(Operand::Name(name.into()).into(), self.operand()?.into()),
            name if self.eat("+") => Operand::Sum(Operand::Name(name.into()).into(), self.integer()?),
            name => Operand::Name(name.into()),
        })
    }

    fn integer(&mut self) -> Result<i64> {
        let negative = self.eat("-");
        let word = self.advance()?.trim_end_matches('U');
        let value = match word.split_at_checked(2) {
            Some(("0x" | "0X" | "0f" | "0F" | "0d" | "0D", digits)) => u64::from_str_radix(digits, 16),
            _ => word.parse(),
        };
        let value = value.map_err(|_| fault!(InvalidPtx, "expected a number, found `{word}`"))? as i64;
        Ok(if negative { value.wrapping_neg() } else { value })
    }

    fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn peek(&self) -> &'a str {
        self.tokens.get(self.next).map_or("", |token| token.text)
    }

    fn advance(&mut self) -> Result<&'a str> {
        let text = self.peek();
        ensure!(!text.is_empty(), InvalidPtx, "the module ends early");
        self.next += 1;
        Ok(text)
    }

    fn eat(&mut self, text: &str) -> bool {
        let found = self.peek() == text;
        self.next += usize::from(found);
        found
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        ensure!(self.eat(text), InvalidPtx, "expected `{text}`, found `{}`", self.peek());
        Ok(())
    }

    /// The line of the token last read.
    fn line(&self) -> u32 {
        self.tokens.get(self.next.saturating_sub(1)).map_or(0, |token| token.line)
    }

    fn on_line(&self, line: u32) -> bool {
        self.tokens.get(self.next).is_some_and(|token| token.line == line)
    }

    fn skip_line(&mut self) {
        let line = self.line();
        while self.on_line(line) {
            self.next += 1;
        }
    }

    fn skip_past(&mut self, end: &str) -> Result<()> {
        while self.advance()? != end {}
        Ok(())
    }
}
