//! A CEL expression that selects devices.

use std::{
    fmt,
    hash::{Hash, Hasher},
    sync::{Arc, LazyLock},
    thread,
};

use cel::{
    Context, DeclarationError, Env, ExecutionError, IdedExpr, RuntimeOptions, Value,
    common::ast::{EntryExpr, Expr, LiteralValue},
    extensions,
};

use super::{
    DeviceModel,
    cel_values::{self, Fields, UNSEEN},
};
use crate::{api::devices::Attributes, model::Text};

/// The API server has the same limit.
const MAX_BYTES: usize = 10 * 1024;
/// The interpreter recurses, and must stay within the stack of any thread.
const MAX_DEPTH: u16 = 20;
/// A build without optimization takes some 200 KiB to parse each level of nesting.
const PARSER_STACK_BYTES: usize = 32 << 20;
const MAX_COST: u64 = 10_000_000;
const MAX_ITERATIONS: u64 = 10_000;
/// No attribute is longer.
const MAX_ATTRIBUTE_BYTES: u64 = 64;
const MAX_QUOTED_BYTES: usize = 200;

static ENVIRONMENT: LazyLock<Result<Arc<Env>, DeclarationError>> = LazyLock::new(|| {
    let mut env = Env::stdlib().with_optional_support(true);
    env.set_options(RuntimeOptions::default().with_max_iterations(MAX_ITERATIONS));
    env.add_extension(extensions::bindings)?;
    env.add_extension(extensions::strings)?;
    env.add_extension(extensions::sets)?;
    env.add_extension(extensions::network)?;
    env.add_extension(cel_values::quantities)?;
    env.add_extension(cel_values::versions)?;
    Ok(env.into())
});

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Match {
    Yes,
    No,
    /// The answer depends on something that only a real device can show.
    Unseen,
}

pub struct DeviceSelector {
    expression: Text,
    program: IdedExpr,
    environment: Arc<Env>,
}

fn quoted(expression: &str) -> String {
    let words: Vec<_> = expression.split_whitespace().collect();
    let line = words.join(" ");
    let end = line.floor_char_boundary(MAX_QUOTED_BYTES);
    format!("`{}{}`", &line[..end], if end < line.len() { "..." } else { "" })
}

/// An upper bound on the size of what the expression builds, and so on its work. The iteration
/// limit alone would let a few bindings double a string until memory runs out.
fn cost<'a>(expression: &'a IdedExpr, scope: &mut Vec<(&'a str, u64)>) -> u64 {
    let mut combined = |parts: Vec<&'a IdedExpr>, with: fn(u64, u64) -> u64| {
        parts.into_iter().map(|part| cost(part, scope)).fold(1, with)
    };
    match &expression.expr {
        Expr::Literal(LiteralValue::String(text)) => text.inner().len() as u64 + 1,
        Expr::Literal(LiteralValue::Bytes(bytes)) => bytes.inner().len() as u64 + 1,
        Expr::Ident(name) => {
            let bound = scope.iter().rev().find(|(variable, _)| variable == name);
            bound.map_or(MAX_ATTRIBUTE_BYTES, |(_, size)| *size)
        }
        Expr::Select(select) => cost(&select.operand, scope),
        Expr::List(list) => combined(list.elements.iter().collect(), u64::saturating_add),
        Expr::Map(map) => {
            let parts = map.entries.iter().flat_map(|entry| match &entry.expr {
                EntryExpr::MapEntry(entry) => vec![&entry.key, &entry.value],
                EntryExpr::StructField(field) => vec![&field.value],
            });
            combined(parts.collect(), u64::saturating_add)
        }
        // A format string can ask for any precision.
        Expr::Call(call) if call.func_name == "format" => u64::MAX,
        Expr::Call(call) => {
            let multiplies = ["replace", "join"].contains(&call.func_name.as_str());
            let with = if multiplies { u64::saturating_mul } else { u64::saturating_add };
            combined(call.target.as_deref().into_iter().chain(&call.args).collect(), with)
        }
        Expr::Comprehension(it) => {
            let range = cost(&it.iter_range, scope);
            let start = cost(&it.accu_init, scope);
            scope.extend([(it.iter_var.as_str(), range), (it.accu_var.as_str(), start)]);
            let step = cost(&it.loop_step, scope);
            let result = cost(&it.result, scope);
            scope.truncate(scope.len() - 2);
            let rounds = match &it.iter_range.expr {
                Expr::List(list) => list.elements.len() as u64,
                _ => range,
            };
            rounds.saturating_mul(step).saturating_add(range).saturating_add(result)
        }
        Expr::Struct(_) => u64::MAX,
        Expr::Literal(_) | Expr::Unspecified => 1,
    }
}

/// The parser gets a thread of its own, for the sake of its stack.
fn parse(environment: &Env, expression: &str) -> Result<IdedExpr, String> {
    let parse = || {
        let parsed = environment.parser().max_recursion_depth(MAX_DEPTH).parse(expression);
        parsed.map_err(|all| all.errors.first().map(|it| it.msg.clone()).unwrap_or_default())
    };
    thread::scope(|scope| {
        let parser =
            thread::Builder::new().stack_size(PARSER_STACK_BYTES).spawn_scoped(scope, parse);
        let finished = parser.map_err(|error| error.to_string())?.join();
        finished.map_err(|_| "the parser has failed".to_owned())?
    })
}

impl DeviceSelector {
    pub fn compile(expression: &Text) -> Result<Self, String> {
        let refusal = |why: &str| format!("the selector {} {why}", quoted(expression));
        if expression.len() > MAX_BYTES {
            return Err(refusal("is longer than 10 KiB; shorten it"));
        }
        let environment = ENVIRONMENT.clone().map_err(|error| error.to_string())?;
        let program = parse(&environment, expression).map_err(|why| {
            refusal(&format!(
                "is not valid CEL: {}",
                &why[..why.floor_char_boundary(MAX_QUOTED_BYTES)]
            ))
        })?;
        if cost(&program, &mut Vec::new()) > MAX_COST {
            return Err(refusal("could cost too much to evaluate; simplify it"));
        }
        Ok(Self { expression: expression.clone(), program, environment })
    }

    /// Without `own`, the answer holds for every device of the model, or is `Unseen`.
    pub fn test(&self, model: &DeviceModel, own: Option<&Attributes>) -> Result<Match, String> {
        let mut context = Context::with_env(self.environment.clone());
        context.add_variable_as_val("device", Box::new(Fields::of_device(model, own)));
        let why = match context.resolve(&self.program) {
            Ok(Value::Bool(true)) => return Ok(Match::Yes),
            Ok(Value::Bool(false)) => return Ok(Match::No),
            Err(ExecutionError::FunctionError { function, .. }) if function == UNSEEN => {
                return Ok(Match::Unseen);
            }
            Ok(_) => "its result is not true or false".into(),
            Err(ExecutionError::UndeclaredReference(name)) => {
                format!("{name} is unknown, or not supported by this controller")
            }
            Err(ExecutionError::NoSuchKey(name)) => {
                format!("the device has no {name}; correct the name, or test for it with has()")
            }
            Err(error) => error.to_string(),
        };
        let why = &why[..why.floor_char_boundary(MAX_QUOTED_BYTES)];
        Err(format!("the selector {self} fails on a device of {}: {why}", model.driver))
    }
}

impl fmt::Display for DeviceSelector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&quoted(&self.expression))
    }
}

impl fmt::Debug for DeviceSelector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.expression.fmt(f)
    }
}

impl PartialEq for DeviceSelector {
    fn eq(&self, other: &Self) -> bool {
        self.expression == other.expression
    }
}

impl Eq for DeviceSelector {}

impl Hash for DeviceSelector {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.expression.hash(state);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::devices::Device;

    fn answer(expression: &str, device: &Device) -> String {
        let expression = expression.replace('A', "device.attributes['gpu.example']");
        let expression = expression.replace('C', "device.capacity['gpu.example']");
        let selector = DeviceSelector::compile(&expression.into());
        match selector.and_then(|it| it.test(&device.model, Some(&device.own))) {
            Ok(answer) => format!("{answer:?}"),
            Err(why) => why,
        }
    }

    fn gpu() -> Device {
        let attributes = json!({
            "type": {"string": "gpu"}, "index": {"int": 3}, "ecc": {"bool": true},
            "compute": {"version": "8.0.0"}, "uuid": {"string": "g-1"}, "bus.example/root": {"int": 0},
        });
        let capacity = serde_json::from_value(json!({"memory": "40Gi"})).unwrap();
        Device::new(&"gpu.example".into(), &serde_json::from_value(attributes).unwrap(), &capacity)
    }

    #[test]
    fn selectors_are_read_as_kubernetes_reads_them() {
        let cases = [
            ("device.driver == 'gpu.example' && A.type == 'gpu' && A.ecc", "Yes"),
            ("A.index in [1, 2] || A.uuid != 'g-1'", "No"),
            ("device.attributes['bus.example'].root == 0", "Yes"),
            ("C.memory == quantity('40960Mi')", "Yes"),
            ("C.memory.isGreaterThan(quantity('40G'))", "Yes"),
            ("C.memory.sub(quantity('1Gi')).add(1).isLessThan(quantity('39Gi'))", "No"),
            ("A.compute.isLessThan(semver('10.0.0')) && A.compute.major() == 8", "Yes"),
            ("A.compute == semver('v08', true)", "Yes"),
            ("cel.bind(g, A, g.type.matches('^g') && has(g.index) && 'ecc' in g)", "Yes"),
            ("A.?brand.orValue('') == 'x' || has(device.attributes['other'].type)", "No"),
            ("['mig', 'gpu'].exists(it, it == A.type)", "Yes"),
            ("A.brand == 'x'", "the device has no brand"),
            ("A.type", "not true or false"),
            ("A.type.find('g') == 'g'", "find is unknown, or not supported"),
            ("C.memory >= quantity('1Gi')", "fails on a device of gpu.example"),
            ("A.type ==", "is not valid"),
        ];
        for (expression, expected) in cases {
            let answer = answer(expression, &gpu());
            assert!(answer.contains(expected), "{expression}: {answer}");
        }
    }

    #[test]
    fn what_a_predicted_device_lacks_is_unseen_unless_the_rest_decides() {
        let cases = [
            ("A.brand == 'x'", "Unseen"),
            ("has(A.brand)", "Unseen"),
            ("'brand' in A", "Unseen"),
            ("A.?brand.orValue('') == 'x'", "Unseen"),
            ("A.brand == 'x' && A.type == 'mig'", "No"),
            ("A.brand == 'x' || A.type == 'gpu'", "Yes"),
        ];
        for (expression, expected) in cases {
            assert_eq!(answer(expression, &gpu().partly_known()), expected, "{expression}");
        }
    }

    #[test]
    fn the_deepest_expression_that_is_accepted_runs() {
        let nested = |depth| "[true].exists(x, ".repeat(depth) + "A.ecc" + &")".repeat(depth);
        let answers: Vec<_> = (1..40).map(|depth| answer(&nested(depth), &gpu())).collect();
        assert!(answers[5] == "Yes" && answers[38].contains("is not valid"), "{answers:?}");
    }

    #[test]
    fn an_expression_that_would_explode_is_refused_before_it_runs() {
        let doubling =
            "cel.bind(s, s + s + s + s + s + s, ".repeat(12) + "s == ''" + &")".repeat(12);
        let loops = "[0,1,2,3,4,5,6,7,8,9].all(x, ".repeat(9) + "true" + &")".repeat(9);
        let cases = [
            format!("cel.bind(s, 'xx', {doubling})"),
            loops,
            "(".repeat(4000) + "true" + &")".repeat(4000),
            "1+".repeat(4000) + "1 == 0",
            "!".repeat(9000) + "x",
            "{1: [".repeat(900),
            "true ? false : ".repeat(600) + "true",
            "1 in ".repeat(600) + "[]",
            "device".to_owned() + &".a".repeat(600),
            "true && ".repeat(2000) + "true",
        ];
        for expression in cases {
            assert!(answer(&expression, &gpu()).starts_with("the selector `"), "{expression}");
        }
    }
}
