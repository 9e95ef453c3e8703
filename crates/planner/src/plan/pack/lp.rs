//! The cheapest fractional mix of node kinds that covers a demand, and what that makes each resource worth.

use smallvec::SmallVec;

/// One kind of node: its price, and what it supplies in each row.
pub struct Supply {
    pub price: f64,
    pub amounts: SmallVec<[f64; 6]>,
}

#[derive(Clone, Debug, Default)]
pub struct Mix {
    /// The worth of one unit of each row.
    pub unit_prices: Vec<f64>,
    /// How much of what the mix supplies in each row is demanded, from 0 to 1.
    pub utilization: Vec<f64>,
    pub nodes: f64,
    pub price: f64,
}

const TINY: f64 = 1e-10;
const MAX_PIVOTS: usize = 60;

/// Runs the simplex method on the dual, which has only one variable per row and is feasible at zero.
pub fn cheapest_mix(supplies: &[Supply], demand: &[f64]) -> Mix {
    let (rows, width) = (demand.len(), demand.len() + 1);
    // Demands are whole numbers, here scaled to 1. A row that nothing supplies cannot be covered, and is left out.
    let is_used =
        |row: usize| demand[row] >= 0.5 && supplies.iter().any(|supply| supply.amounts[row] > 0.0);
    let scale: Vec<_> =
        (0..rows).map(|row| if is_used(row) { 1.0 / demand[row] } else { 0.0 }).collect();
    let mut table = Vec::with_capacity((supplies.len() + 1) * width);
    for supply in supplies {
        table.extend(
            supply
                .amounts
                .iter()
                .zip(&scale)
                .map(|(amount, scale)| amount * scale)
                .chain([supply.price]),
        );
    }
    let kinds = table.len() / width;
    table.extend(scale.iter().map(|scale| if *scale > 0.0 { -1.0 } else { 0.0 }).chain([0.0]));
    // Variables 0..rows are unit prices; the rest are the kinds' slacks.
    let (mut free, mut basic): (Vec<_>, Vec<_>) =
        ((0..rows).collect(), (rows..rows + kinds).collect());

    for _ in 0..MAX_PIVOTS {
        let objective = &table[kinds * width..][..rows];
        let steepest = (0..rows).min_by(|a, b| objective[*a].total_cmp(&objective[*b]));
        let Some(column) = steepest.filter(|column| objective[*column] < -TINY) else { break };
        let ratio = |line: &usize| table[line * width + rows] / table[line * width + column];
        let limiting = (0..kinds).filter(|line| table[line * width + column] > TINY);
        let Some(line) = limiting.min_by(|a, b| ratio(a).total_cmp(&ratio(b))) else { break };
        pivot(&mut table, width, line, column);
        std::mem::swap(&mut free[column], &mut basic[line]);
    }

    let mut mix =
        Mix { unit_prices: vec![0.0; rows], price: table[kinds * width + rows], ..Mix::default() };
    for (line, row) in basic.iter().enumerate().filter(|(_, variable)| **variable < rows) {
        mix.unit_prices[*row] = table[line * width + rows].max(0.0) * scale[*row];
    }
    let mut supplied = vec![0.0; rows];
    for (column, variable) in free.iter().enumerate() {
        let Some(supply) = variable.checked_sub(rows).and_then(|kind| supplies.get(kind)) else {
            continue;
        };
        let count = table[kinds * width + column].max(0.0);
        supplied.iter_mut().zip(&supply.amounts).for_each(|(sum, amount)| *sum += count * amount);
        mix.nodes += count;
    }
    mix.utilization = demand
        .iter()
        .zip(supplied)
        .map(|(demand, supplied)| (demand / supplied.max(TINY)).min(1.0))
        .collect();
    mix
}

fn pivot(table: &mut [f64], width: usize, line: usize, column: usize) {
    let inverse = 1.0 / table[line * width + column];
    let mut leading: SmallVec<[f64; 8]> =
        table[line * width..][..width].iter().map(|cell| cell * inverse).collect();
    leading[column] = inverse;
    for cells in table.chunks_exact_mut(width) {
        let factor = std::mem::take(&mut cells[column]);
        cells.iter_mut().zip(&leading).for_each(|(cell, lead)| *cell -= factor * lead);
    }
    table[line * width..][..width].copy_from_slice(&leading);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mixes_the_two_kinds_that_bracket_the_demand() {
        let kinds = [(4.0, [4.0, 8.0]), (5.0, [4.0, 16.0]), (8.0, [4.0, 32.0])];
        let mix = |demand: [f64; 2]| {
            cheapest_mix(
                &kinds.map(|(price, amounts)| Supply { price, amounts: amounts[..].into() }),
                &demand,
            )
        };
        let close = |found: &[f64], expected: &[f64]| {
            found.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-9)
        };
        let between = mix([8.0, 24.0]);
        assert!(
            close(&[between.price, between.nodes], &[9.0, 2.0])
                && close(&between.unit_prices, &[0.75, 0.125]),
            "{between:?}"
        );
        let beyond = mix([8.0, 4.0]);
        assert!(
            close(&beyond.unit_prices, &[1.0, 0.0]) && close(&beyond.utilization, &[1.0, 0.25]),
            "{beyond:?}"
        );
    }
}
